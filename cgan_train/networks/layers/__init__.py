"""Layers that the generators and discriminators share."""
