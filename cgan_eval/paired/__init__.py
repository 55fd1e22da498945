"""Evaluation of paired models, which take an input image, a mask or a vector."""
