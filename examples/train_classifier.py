"""Train a PyTorch classifier on synthetic images that are generated during training."""

import argparse
import math
from itertools import islice

import torch
from torch import nn

from cgan_serve import Sampler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="demo")
parser.add_argument("steps", nargs="?", type=int, default=300)
options = parser.parse_args()

sampler = Sampler(options.model)
classifier = nn.Sequential(
    nn.Flatten(), nn.Linear(math.prod(sampler.metadata.shape), 128), nn.ReLU(), nn.Linear(128, len(sampler.classes))
)
optimizer = torch.optim.Adam(classifier.parameters(), 2e-3)


def convert_to_tensors(images, labels):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255, torch.from_numpy(labels)


for batch in islice(sampler.batches(128, seed=1), options.steps):
    images, labels = convert_to_tensors(*batch)
    loss = nn.functional.cross_entropy(classifier(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

images, labels = convert_to_tensors(*next(sampler.batches(1000, seed=2)))
print(f"Accuracy on held-out synthetic images: {(classifier(images).argmax(1) == labels).float().mean():.3f}")
