"""The HTTP server behind `cgan serve`."""
