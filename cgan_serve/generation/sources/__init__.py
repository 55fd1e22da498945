"""What determines a dataset besides the model and the seed: inputs, real images and a classifier."""
