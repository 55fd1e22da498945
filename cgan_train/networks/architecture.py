"""The hyperparameters that determine the layers of the generator and the discriminator."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cgan_data.conditions import (
    Condition,
    parse_condition,
)
from cgan_data.images.transforms import Shape


def count_upsamplings(shape: Shape, max_stem_side: int) -> int:
    """Return the number of 2x upsamplings from a first feature map whose longer side is at most `max_stem_side`."""
    count = 1
    while -(-max(shape[:2]) // 2**count) > max_stem_side:
        count += 1
    return count


def select_attention_stage(sides: Sequence[int], max_side: int) -> int | None:
    """Return the index of the first of the largest `sides` up to `max_side`, or else of the smallest.

    Return None if `max_side` is 0, which disables attention.
    """
    return sides.index(max((side for side in sides if side <= max_side), default=min(sides))) if max_side else None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A generator's hyperparameters, as a checkpoint stores them. Rebuilding it needs no preset and no budget."""

    body: str
    conditioning: str
    z_dim: int
    noise: str
    widths: tuple[int, ...]
    """Channels at each resolution, from the stem to the image."""
    batch_norm: bool
    attention: int
    shape: Shape
    classes: int
    condition: Condition | None = None
    """The condition that replaces the class label, if any."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"condition": self.condition and self.condition.to_dict()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Architecture":
        condition: Any = values.get("condition") and parse_condition(values["condition"])
        return cls(**values | {"condition": condition})

    @property
    def stem_size(self) -> tuple[int, int]:
        """The height and width of the first feature map. If the last is larger than the image, it is cropped."""
        factor = 2 ** (len(self.widths) - 1)
        return -(-self.shape[0] // factor), -(-self.shape[1] // factor)
