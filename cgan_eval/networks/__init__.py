"""The networks that evaluation trains or downloads."""
