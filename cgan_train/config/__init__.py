"""The settings, presets and budget of a run."""
