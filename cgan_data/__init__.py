"""Reads, decodes and splits image datasets, and writes them in the same formats."""
