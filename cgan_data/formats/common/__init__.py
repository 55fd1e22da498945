"""The types and functions that the readers and writers of all formats share."""
