"""Trains a conditional GAN on a dataset and writes a checkpoint."""

from cgan_base.dependencies import require_extra

require_extra("train", "torch", "tensorboard")

from cgan_train.run import train  # noqa: E402

__all__ = ["train"]
