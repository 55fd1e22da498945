"""Conversion of a graph to reduced precision."""
