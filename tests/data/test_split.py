"""The held-out split of data that has none of its own."""

import hashlib
import json
from io import BytesIO
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from cgan_base.errors import InputError
from cgan_data.images import decoding
from cgan_data.loading.dataset import count_training_images, load_dataset
from cgan_data.loading.near_duplicates import THUMBNAIL_LENGTH, group_near_duplicates
from cgan_data.loading.split import SplitRule


def make_images(count, seed=0):
    """Return smooth, distinct uint8 images [count, 24, 24, 3]."""
    grids = np.random.default_rng(seed).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(grid).resize((24, 24), Image.Resampling.BILINEAR) for grid in grids])


def get_held_out_mask(images, labels, **options):
    is_held_out = np.zeros(len(labels), bool)
    is_held_out[load_dataset((images, labels), held_out=True, **options).source_indices] = True
    assert load_dataset((images, labels), **options).source_indices.tolist() == np.flatnonzero(~is_held_out).tolist()
    return is_held_out


def test_default_split_holds_out_enough_to_evaluate_each_class():
    labels = np.repeat(np.arange(6), [20, 25, 40, 200, 1000, 1])
    counts = np.bincount(labels[get_held_out_mask(make_images(len(labels)), labels)], minlength=6).tolist()
    assert counts[:2] == [10, 10] and 10 <= counts[2] <= 15 and counts[3] == 20 and 35 <= counts[4] <= 65
    assert counts[5] == 0


def test_split_is_independent_of_order_and_size_and_added_images_never_hold_out_a_training_image():
    images, labels = make_images(300), np.arange(300) % 2
    masks = [get_held_out_mask(images[:count], labels[:count]) for count in (40, 70, 120, 180, 300)]
    for previous, current in pairwise(masks):
        assert not (current[: len(previous)] & ~previous).any()
    assert (get_held_out_mask(images[::-1], labels[::-1], size=8)[::-1] == masks[-1]).all()


@pytest.mark.parametrize(("holdout", "expected_counts"), [(0, [50, 10]), (0.3, [35, 7]), (0.99, [1, 1])])
def test_holdout_sets_the_fraction_and_its_stored_rule_repeats_the_split(holdout, expected_counts):
    arrays = make_images(60), np.repeat([0, 1], [50, 10])
    dataset = load_dataset(arrays, holdout=holdout)
    rule = SplitRule.from_dict(json.loads(json.dumps(dataset.split_rule.to_dict())))
    assert (
        dataset.counts == expected_counts and load_dataset(arrays, split_rule=rule).fingerprint == dataset.fingerprint
    )


def test_invalid_holdout_or_rule_is_rejected(tmp_path):
    images, labels = make_images(4), [0, 1, 0, 1]
    for holdout in (1, 20, -0.1, float("nan"), "0.1"):
        with pytest.raises(InputError, match="must be a fraction"):
            load_dataset((images, labels), holdout=holdout)
    np.savez(tmp_path / "d.npz", x_train=images, y_train=labels, x_test=images, y_test=labels)
    with pytest.raises(InputError, match="only to data without a test"):
        load_dataset(tmp_path / "d.npz", holdout=0.1)
    assert load_dataset(tmp_path / "d.npz", split_rule=SplitRule(holdout=0.5)).counts == [2, 2]
    for values, message in [({"version": 3, "holdout": None}, "version 3"), ({}, "needs the keys")]:
        with pytest.raises(InputError, match=message):
            SplitRule.from_dict(values)


def test_run_without_a_stored_rule_keeps_the_five_percent_split():
    images, labels = make_images(200), np.arange(200) % 2
    hashes = [int(hashlib.sha256(image.tobytes()).hexdigest()[:16], 16) for image in images]
    is_held_out = get_held_out_mask(images, labels, split_rule=SplitRule.from_dict(None))
    assert is_held_out.any() and is_held_out.tolist() == [value / 2**64 < 0.05 for value in hashes]


@pytest.mark.parametrize("holdout", [None, 0.5])
def test_near_duplicates_stay_in_one_split_also_across_classes(holdout):
    originals, labels = make_images(80), np.arange(80) % 2

    def recompress(image):
        Image.fromarray(image).resize((48, 48), Image.Resampling.BICUBIC).save(buffer := BytesIO(), "JPEG", quality=90)
        return Image.open(buffer).resize((24, 24), Image.Resampling.LANCZOS)

    noisy = (originals + np.random.default_rng(1).integers(-3, 4, originals.shape)).clip(0, 255).astype(np.uint8)
    images = np.concatenate([originals, noisy, [recompress(image) for image in originals]])
    copy_labels = np.where(np.arange(80) < 20, 1 - labels, labels)
    masks = get_held_out_mask(images, np.concatenate([labels, labels, copy_labels]), holdout=holdout).reshape(3, 80)
    assert (masks == masks[0]).all() and np.bincount(labels[masks[0]]).min() >= 10


def test_class_with_little_variation_is_still_split():
    images = (make_images(1) * 0.9 + make_images(60, seed=1) * 0.03).astype(np.uint8)
    assert get_held_out_mask(images, np.zeros(60, int)).sum() >= 10


def test_grouping_finds_known_pairs_across_chunks():
    rng = np.random.default_rng(0)
    originals = rng.integers(3, 253, (5000, THUMBNAIL_LENGTH))
    thumbnails = np.concatenate([originals, originals + rng.integers(-3, 4, originals.shape)]).astype(np.uint8)
    assert group_near_duplicates(thumbnails, np.zeros(10_000, int)).tolist() == [*range(5000)] * 2


def test_counting_matches_load_and_writes_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CGAN_CACHE", str(tmp_path / "cache"))
    for index, image in enumerate(make_images(60)):
        path = tmp_path / "data" / ("train" if index < 56 else "test") / "ab"[index % 3 == 0] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    counts = count_training_images(tmp_path / "data/train", classes=["x", "y"])
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "_open_image", None)
        assert count_training_images(tmp_path / "data") == {"a": 37, "b": 19}
    assert not any(path.is_file() for path in (tmp_path / "cache").rglob("*"))
    assert counts == dict(zip("xy", load_dataset(tmp_path / "data/train").counts, strict=True)) and counts["x"] <= 27
