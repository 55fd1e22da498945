"""Loads a generator from a checkpoint or a user's module."""
