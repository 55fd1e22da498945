"""One metric per module. Features are [N, D]. Images are floats [N, C, H, W] in [0, 1] unless stated otherwise."""
