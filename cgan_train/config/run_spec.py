"""The arguments of a run, resolved for its dataset and compared with those of the checkpoint that it resumes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from cgan_base.errors import InputError, format_list
from cgan_data.images.transforms import Shape
from cgan_data.loading.dataset import Dataset
from cgan_data.loading.split import SplitRule
from cgan_train.config.budget import Budget, resolve_widths
from cgan_train.config.loader import is_large_image, read_preset, resolve_config
from cgan_train.config.schema import Config
from cgan_train.networks.architecture import Architecture
from cgan_train.storage.checkpoint import Checkpoint

_SMALL_IMAGE_PRESET, PHOTO_PRESET = "default", "photo"
_NETWORK_SETTINGS = (
    "generator", "discriminator", "conditioning", "z_dim", "width", "d_width", "growth", "max_width", "stem",
    "spectral_norm", "scales", "features",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    preset: str
    config: Config
    architecture: Architecture
    budget: Budget
    seed: int
    world_size: int
    source_hash: str | None
    """The hash of the initial weights, if the run fine-tunes a checkpoint."""

    def to_dict(self) -> dict[str, Any]:
        """Return the entries of `Checkpoint.run` that stay constant during the run."""
        values = {"preset": self.preset, "config": self.config.model_dump(), "seed": self.seed, **asdict(self.budget)}
        return values | {"processes": self.world_size, "source": self.source_hash}


def list_presets(
    preset: str | None, settings: Mapping[str, object], source: Checkpoint | None
) -> dict[str, dict[str, Any]]:
    """Return the tables of the presets that the arguments allow, by name. `select_preset` chooses among them."""
    if source:
        return {source.run["preset"]: _read_source_preset(preset, settings, source)}
    tables = {preset or _SMALL_IMAGE_PRESET: read_preset(preset or _SMALL_IMAGE_PRESET, settings)}
    if preset is None:
        with suppress(InputError):  # The settings select components that only the other preset has.
            tables[PHOTO_PRESET] = read_preset(PHOTO_PRESET, settings)
    return tables


def select_preset(tables: Mapping[str, object], shape: Shape) -> str:
    return PHOTO_PRESET if PHOTO_PRESET in tables and is_large_image(shape) else next(iter(tables))


def _read_source_preset(preset: str | None, settings: Mapping[str, object], source: Checkpoint) -> dict[str, Any]:
    """Fine-tuning keeps the preset and the network shapes of `source`."""
    if preset not in (None, source.run["preset"]):
        raise InputError(f"The checkpoint to fine-tune (--from) has the preset {source.run['preset']}, not {preset}.")
    stored_settings, architecture = source.run["config"], source.architecture
    fixed_settings = {key: stored_settings[key] for key in _NETWORK_SETTINGS if key in stored_settings} | {
        "g_conditioning": architecture.conditioning,
        "noise": architecture.noise,
        "batch_norm": architecture.batch_norm,
        "attention": architecture.attention,
    }
    table = read_preset(source.run["preset"], fixed_settings | dict(settings))
    if changed_keys := [key for key, value in fixed_settings.items() if table[key] != value]:
        raise InputError(
            f"Fine-tuning keeps the checkpoint's networks, so it cannot change {format_list(changed_keys)}."
        )
    return table


def make_run_spec(
    preset: str,
    table: Mapping[str, Any],
    dataset: Dataset,
    budget: Budget,
    seed: int,
    world_size: int,
    source: Checkpoint | None,
    device_type: str,
) -> RunSpec:
    config = resolve_widths(resolve_config(table, dataset.shape), dataset.shape, budget, device_type)
    return RunSpec(
        preset=preset,
        config=config,
        architecture=config.build_architecture(dataset.shape, len(dataset.classes), dataset.condition),
        budget=budget,
        seed=seed,
        world_size=world_size,
        source_hash=None if source is None else source.compute_weights_hash(),
    )


def make_resume_spec(
    spec: RunSpec,
    table: Mapping[str, Any],
    dataset: Dataset,
    checkpoint: Checkpoint,
    has_seed: bool,
    run_directory: object,
) -> RunSpec:
    """Return the spec that resumes `checkpoint`, or raise InputError that names the differences.

    A width that `table` leaves to the budget is the checkpoint's, because the run may have started on another device
    or with a smaller budget. Unless `has_seed` is true, the seed is the checkpoint's too.
    """
    remedy = "another output directory; --from fine-tunes its weights."
    if checkpoint.training is None:
        raise InputError(f"{run_directory} already exists and cannot be resumed. Choose {remedy}")
    config, stored_settings = resolve_config(table, dataset.shape), checkpoint.run["config"]
    config = config.model_copy(update={"width": config.width or stored_settings["width"]})
    config = resolve_widths(config, dataset.shape, spec.budget)
    architecture = config.build_architecture(dataset.shape, len(dataset.classes), dataset.condition)
    spec = replace(spec, config=config, architecture=architecture)
    spec = spec if has_seed else replace(spec, seed=checkpoint.run["seed"])
    if differences := _list_differences(spec, dataset, checkpoint):
        raise InputError(
            f"{run_directory} already exists and contains a run that differs in {format_list(differences)}. "
            f"Repeat its command to resume it, or choose {remedy}"
        )
    return spec


def _list_differences(spec: RunSpec, dataset: Dataset, checkpoint: Checkpoint) -> list[str]:
    def describe_changes(pairs: Mapping[str, tuple[object, object]]) -> list[str]:
        return [f"{key} (stored {old}, requested {new})" for key, (old, new) in pairs.items() if old != new]

    stored, requested = checkpoint.run, spec.to_dict()
    budget_keys = () if spec.budget.exceeds(Budget(stored["minutes"], stored["steps"])) else ("minutes", "steps")
    arguments = {key: (stored[key], requested[key]) for key in ("preset", "seed", *budget_keys, "processes")}
    arguments["image shape"] = checkpoint.architecture.shape, dataset.shape
    arguments["holdout"] = SplitRule.from_dict(checkpoint.split_rule).holdout, dataset.split_rule.holdout
    long_values = {
        "the training images": (checkpoint.fingerprint, dataset.fingerprint),
        "the class names": (checkpoint.classes, dataset.classes),
        "--from": (stored["source"], requested["source"]),
    }
    differences = describe_changes(arguments) + [name for name, (old, new) in long_values.items() if old != new]
    # The settings depend on the values above, so they are listed only if those are equal.
    settings = {key: (stored["config"].get(key), value) for key, value in requested["config"].items()}
    return differences or describe_changes(settings)
