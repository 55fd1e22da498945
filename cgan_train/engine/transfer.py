"""Initializes a run from a checkpoint that may have different classes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cgan_train.engine.step import Gan
from cgan_train.networks.architecture import Architecture
from cgan_train.storage.checkpoint import Checkpoint


def transfer_weights(source: Checkpoint, gan: Gan, architecture: Architecture, class_names: Sequence[str]) -> None:
    """Copy every compatible weight. Per-class weights are matched by class name; a new class gets their mean."""
    source_labels = {name: label for label, name in enumerate(source.classes)}
    label_indices = torch.tensor(
        [source_labels.get(name, len(source_labels)) for name in class_names], dtype=torch.int64
    )
    # Networks with one more class reveal which axis of each weight is indexed by class.
    with torch.random.fork_rng(devices=[]):
        probe = Gan(gan.config, replace(architecture, classes=len(class_names) + 1))
    source_states = source.training or {"generator": source.generator.state_dict()}
    for name, network in gan.networks.items():
        probe_state, source_state = probe.networks[name].state_dict(), source_states.get(name, {})
        network.load_state_dict(
            _adapt_state_dict(network.state_dict(), probe_state, source_state, label_indices, len(source_labels)),
            strict=False,
        )


def _adapt_state_dict(
    initial_state: Mapping[str, Tensor],
    probe_state: Mapping[str, Tensor],
    source_state: Mapping[str, Tensor],
    label_indices: Tensor,
    source_class_count: int,
) -> dict[str, Tensor]:
    """Return the weights of `source_state` that match `initial_state`, with class axes reindexed.

    A class axis must end with one entry per class. Classifiers with another layout keep their initial weights.
    """
    adapted_state = {}
    for key in initial_state.keys() & source_state.keys():
        weight = source_state[key]
        size_pairs = zip(initial_state[key].shape, probe_state[key].shape, strict=True)
        size_increases = [probe_size - size for size, probe_size in size_pairs]
        if any(size_increases):
            axis = next(axis for axis, increase in enumerate(size_increases) if increase)
            other_count = initial_state[key].shape[axis] - len(label_indices)
            if (
                size_increases[axis] != 1
                or (other_count and axis == 0)
                or weight.shape[axis] != other_count + source_class_count
            ):
                continue
            other_weights, class_weights = weight.split([other_count, source_class_count], axis)
            class_weights = torch.cat([class_weights, class_weights.mean(axis, keepdim=True)], axis)
            weight = torch.cat([other_weights, class_weights.index_select(axis, label_indices)], axis)
        if weight.shape == initial_state[key].shape:
            adapted_state[key] = weight
    return adapted_state
