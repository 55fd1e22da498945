"""Decoding, transforming and encoding single images, and image grids."""
