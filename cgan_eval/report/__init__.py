"""Formats results. `tables` and `findings` hold the wording, which `text` and `html` lay out."""
