"""Runs a model on a CPU or a GPU."""
