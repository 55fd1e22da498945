"""Converts a PyTorch module to an ONNX graph."""
