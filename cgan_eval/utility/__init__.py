"""Measures whether synthetic images improve a classifier."""
