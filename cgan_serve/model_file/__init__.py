"""The model file: its container, its metadata and its noise."""
