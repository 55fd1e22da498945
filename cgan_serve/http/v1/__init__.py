"""The sampling API."""
