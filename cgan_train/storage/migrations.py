"""Converts the content of an older checkpoint to the current format, one format version at a time.

A setting that a format lacks is filled with a literal: the value that describes how that format's runs were trained.
Changing a default in `Config` therefore does not change the meaning of an old checkpoint. A new setting needs a new
format version and a migration here.
"""

from typing import Any

from cgan_data.lineage import Lineage

FORMAT_VERSION = 7

Content = dict[str, Any]


def _add_settings(content: Content, **settings: object) -> Content:
    """Add the `settings` that `content` lacks. Some were introduced while a format was in use."""
    run = content["run"]
    missing_settings = {key: value for key, value in settings.items() if key not in run["config"]}
    return content | {"run": run | {"config": run["config"] | missing_settings}}


def _migrate_format_1(content: Content) -> Content:
    """In format 1, each generator had one fixed conditioning method and owned the label embedding."""
    conditioning = {"plain": "concat_norm", "resnet": "norm"}[content["architecture"]["body"]]
    options = {"noise": "normal", "batch_norm": True, "attention": 0}
    architecture = content["architecture"] | options | {"conditioning": conditioning}
    weights = {
        "condition.embedding.weight" if key == "embedding.weight" else key: weight
        for key, weight in content["generator"].items()
    }
    return _add_settings(
        content | {"architecture": architecture, "generator": weights, "training": None},
        **options,
        g_conditioning=conditioning,
        stem=7,
        leak=0.2,
        init="default",
        class_weight=1.0,
        spectral_norm="discriminator",
        dropout=0.0,
        r1=0.0,
        lecam=0.0,
        augment="none",
    )


def _migrate_format_2(content: Content) -> Content:
    """Format 2 had no oversampling and no precision setting."""
    return _add_settings(content, reuse_fakes=True, balance=0.0, precision="auto")


def _migrate_format_3(content: Content) -> Content:
    """In format 3, the preset `plain` was named `default`, and there were no coverage losses."""
    if content["run"].get("preset") == "default":
        content = content | {"run": content["run"] | {"preset": "plain"}}
    return _add_settings(
        content, scales=1, l1=0.0, feature_matching=0.0, swap=False, compile="auto", steps_a_channel=250, coverage=0.0
    )


def _migrate_format_4(content: Content) -> Content:
    """Format 4 stored no split rule and no image hashes, and of a fine-tuned run's parent only the weights' hash."""
    source = content["run"].get("source")
    ancestors = ({"fingerprint": None, "weights_sha256": source, "steps": None},) if source else ()
    lineage = Lineage(ancestors=ancestors, is_complete=not ancestors)
    return content | {"split_rule": None, "training_hashes": None, "lineage": lineage.to_dict()}


def _migrate_format_5(content: Content) -> Content:
    """Format 5 did not store the number of training images per class."""
    return content | {"images_per_class": None}


def _migrate_format_6(content: Content) -> Content:
    """Format 6 had no pretrained feature network and no quality score, and never mirrored images."""
    content = content | {"run": content["run"] | {"quality": None, "best_quality": None, "best_step": None}}
    return _add_settings(content, features="timm/resnet18.a1_in1k", flip=False)


_MIGRATIONS = {
    1: _migrate_format_1,
    2: _migrate_format_2,
    3: _migrate_format_3,
    4: _migrate_format_4,
    5: _migrate_format_5,
    6: _migrate_format_6,
}


def migrate_content(content: Content, format_version: int) -> Content:
    """Return `content`, which has `format_version`, in the format `FORMAT_VERSION`."""
    for version in range(format_version, FORMAT_VERSION):
        content = _MIGRATIONS[version](content)
    return content
