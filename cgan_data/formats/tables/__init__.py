"""Formats that give labels or vectors in a table beside the images."""
