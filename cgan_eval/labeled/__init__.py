"""Evaluation of class-conditional models."""
