"""DiffAugment (Zhao et al., 2020): differentiable augmentation of the discriminator's inputs.

Real and fake images are both augmented, so the generator does not learn the augmentations.
"""

import torch
from torch import Tensor
from torch.nn import functional


def jitter_color(x: Tensor) -> Tensor:
    """Shift brightness by up to a quarter of the range; scale saturation by 0 to 2 and contrast by 0.5 to 1.5."""
    brightness, saturation, contrast = torch.rand(3, len(x), 1, 1, 1, device=x.device)
    x = x + (brightness - 0.5)
    x = x.mean(dim=1, keepdim=True).lerp(x, 2 * saturation)
    return x.mean(dim=(1, 2, 3), keepdim=True).lerp(x, contrast + 0.5)


def translate_randomly(x: Tensor) -> Tensor:
    """Translate each image by up to an eighth of each side, with zero padding."""
    batch_size, _, height, width = x.shape
    max_dy, max_dx = int(height / 8 + 0.5), int(width / 8 + 0.5)
    padded = functional.pad(x, (max_dx, max_dx, max_dy, max_dy)).permute(0, 2, 3, 1)
    with x.device:
        rows = torch.randint(2 * max_dy + 1, (batch_size, 1, 1)) + torch.arange(height)[:, None]
        columns = torch.randint(2 * max_dx + 1, (batch_size, 1, 1)) + torch.arange(width)
        image_indices = torch.arange(batch_size)[:, None, None]
    return padded[image_indices, rows, columns].permute(0, 3, 1, 2)


def apply_cutout(x: Tensor) -> Tensor:
    """Zero a rectangle of half the height and half the width, centered at a random position."""

    def sample_interval(side: int) -> Tensor:
        with x.device:
            offset = torch.arange(side) - torch.randint(side + 1, (len(x), 1)) + side // 4
        return (offset >= 0) & (offset < side // 2)

    return x.masked_fill(
        sample_interval(x.shape[2])[:, None, :, None] & sample_interval(x.shape[3])[:, None, None, :], 0
    )


def flip_randomly(x: Tensor) -> Tensor:
    """Mirror half of the images. This is applied to the real images only, so the generator does learn it."""
    return x.where(torch.rand(len(x), 1, 1, 1, device=x.device) < 0.5, x.flip(3))


AUGMENTATIONS = {"color": jitter_color, "translation": translate_randomly, "cutout": apply_cutout}


def parse_policy(policy: str) -> list[str]:
    """Return the names in `policy`, which is "none" or a comma-separated list."""
    return [] if policy == "none" else [name.strip() for name in policy.split(",")]


def apply_augmentations(x: Tensor, policy: str) -> Tensor:
    for name in parse_policy(policy):
        x = AUGMENTATIONS[name](x)
    return x
