"""Augmentations, penalties and auxiliary losses that stabilize training."""
