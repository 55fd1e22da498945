"""What a run measures at each checkpoint: mode collapse, a quality score and a preview."""
