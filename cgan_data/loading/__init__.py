"""Decodes a dataset to arrays of equal size, splits it and caches it."""
