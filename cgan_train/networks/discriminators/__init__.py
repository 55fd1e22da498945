"""A discriminator is a backbone and a conditioning head."""
