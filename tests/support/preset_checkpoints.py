"""Checkpoints of the presets' generators, with random weights."""

import numpy as np
import torch

from cgan_data.loading.dataset import load_dataset
from cgan_train.config.loader import get_requested_condition, read_preset, resolve_config
from cgan_train.engine.ema import ModelEma
from cgan_train.networks.generators import GENERATORS
from cgan_train.storage.checkpoint import Checkpoint
from tests.support.pairs import PRESETS, make_box_dataset


def save_preset_checkpoint(preset, path, shape=(18, 22, 3), width=12):
    """`shape` applies to class-conditional presets. Its default makes the generator crop its last feature map."""
    table = read_preset(preset, {"width": width})
    classes, condition, conditions = ("a", "b", "c"), get_requested_condition(table), np.arange(3)
    if condition:
        images, conditions_by_kind = make_box_dataset(20)
        data = load_dataset(
            (images, conditions_by_kind[next(k for k in PRESETS if PRESETS[k] == preset)]), condition=condition
        )
        classes, condition, conditions, shape = (), data.condition, data.conditions, data.shape
    architecture = resolve_config(table, shape).build_architecture(shape, len(classes), condition)
    generator = GENERATORS[architecture.body](architecture)
    for parameter in generator.parameters():  # Conditional norms begin equal for all classes.
        parameter.data += 0.3 * parameter.abs().mean().clamp(min=0.05).item() * torch.randn_like(parameter)
    generator = ModelEma(generator, 0).copy_with_calibrated_batch_norm(
        torch.from_numpy(conditions), architecture.z_dim, 4
    )
    Checkpoint(generator=generator, architecture=architecture, classes=classes, fingerprint="", run={}).save(path)
    return path
