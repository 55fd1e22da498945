"""Over generated trees and tables: every file is accounted for, and no held-out file is trained on."""

import csv
import io
import json
import random
from pathlib import Path

import pytest

from cgan_base.errors import InputError
from cgan_data.conditions import ImageCondition
from cgan_data.loading.dataset import load_dataset
from tests.support.trees import count_items, load_labels, write_tree

SPLIT_NAMES = [
    ("train", "val", "test"),
    ("Training", "Validation", "Testing"),
    ("training_set", "validation_set", "test_set"),
    ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ("TrainImages", "dev", "test1"),
    ("cars-train", "cars-valid", "cars-test"),
]
CLASSES = ["cat", "Dog", "test tube", "0", "17", "Café", "猫", "a, b", "bullet train"]
OTHER_FILES = ["README.md", ".DS_Store", "__MACOSX/._a.png", ".git/config", "docs/paper.pdf", "log.csv"]
SPLIT_COLUMNS = [
    ("split", "train", "val", "test"),
    ("Usage", "Training", "dev", "PrivateTest"),
    ("x", "TRAIN", "valid", "TEST"),
]


def generate_records(rng):
    """Return (split index, class or None) pairs. Split 0 has every class; 1 and 2 may be absent or unlabeled."""
    classes = rng.sample(CLASSES, rng.randint(2, 3))
    records = [(0, name) for name in classes for _ in range(rng.randint(1, 2))]
    for split in rng.choice([[1], [2], [1, 2]]):
        is_labeled = rng.random() < 0.7
        records += [(split, rng.choice(classes) if is_labeled else None) for _ in range(rng.randint(1, 3))]
    return records


def assert_accounted(root, **options):
    dataset = load_dataset(root, threads=1, **options)
    file_count = sum(path.is_file() for path in root.rglob("*"))
    excluded_count = sum(count_items(dataset, role) for role in ("unlabelled", "ignored", "container"))
    assert len(dataset.images) + dataset.other_split_count + excluded_count == file_count


def assert_expected_splits(root, records, paths, **options):
    train, held_out = load_labels(root, paths, **options)
    labeled = [
        {path: label for path, (split, label) in zip(paths, records, strict=True) if split == index and label}
        for index in range(3)
    ]
    if "condition" in options:
        labeled = [dict.fromkeys(split) for split in labeled]
    if labeled[1] or labeled[2]:
        assert (train, held_out) == (labeled[0], labeled[2] or labeled[1])
    else:
        assert train | held_out == labeled[0] and not train.keys() & held_out.keys()
    assert_accounted(root, **options)


def check_class_directories(root, rng):
    records, names = generate_records(rng), rng.choice(SPLIT_NAMES)
    wrapper = rng.choice(["", "data/", "archive (1)/Images/"])
    template = rng.choice(["{split}/{label}", "{split}/images/{label}", "{split}/{label}/images"])
    if names[0] in ("train", "Training") and all(label for _, label in records) and rng.random() < 0.5:
        template = "{label}/{split}"
    paths = [
        f"{wrapper}{template.format(split=names[split], label=label) if label else names[split]}/{index}.png"
        for index, (split, label) in enumerate(records)
    ]
    write_tree(root, [*paths, *((path, "text") for path in rng.sample(OTHER_FILES, 2))])
    assert_expected_splits(root, records, paths)


def check_tables(root, rng):
    records, names, column = generate_records(rng), rng.choice(SPLIT_NAMES), rng.choice(SPLIT_COLUMNS)
    split_source, is_one_hot = rng.choice(["directory", "column", "table"]), rng.random() < 0.3
    classes = sorted({label for _, label in records if label})
    paths = [
        f"{names[split] if split_source == 'directory' else 'images'}/i{index}.png"
        for index, (split, _) in enumerate(records)
    ]
    suffix, file_header = rng.choice([".csv", ".jsonl"]), rng.choice(["file_name", "Image ID", "path"])
    tables = {}
    for path, (split, label) in rng.sample(list(zip(paths, records, strict=True)), len(paths)):
        row = {file_header: rng.choice([path, path.replace("/", "\\"), Path(path).name, Path(path).stem])}
        row |= (
            {name: int(name == label) for name in classes} if is_one_hot else {"label": label or rng.choice(["", -1])}
        )
        row |= {column[0]: column[1 + split]} if split_source == "column" else {}
        tables.setdefault((names[split].split("/")[0] if split_source == "table" else "labels") + suffix, []).append(
            row
        )
    for name, rows in tables.items():
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=rng.choice(",;\t"))
        writer.writeheader()
        writer.writerows(rows)
        write_tree(root, [(name, text.getvalue() if suffix == ".csv" else "\n".join(map(json.dumps, rows)))])
    write_tree(root, [*paths, "images/unlisted.png", (rng.choice(OTHER_FILES), "text")])
    assert_expected_splits(root, records, paths)


def check_pairs(root, rng):
    records, names = generate_records(rng), rng.choice(SPLIT_NAMES)
    template = rng.choice(["", "data/"]) + rng.choice(["{split}/{side}", "{side}s/{split}"]) + "/{index}.png"
    paths, inputs = (
        [template.format(split=names[split], side=side, index=index) for index, (split, _) in enumerate(records)]
        for side in ("target", "input")
    )
    if rng.random() < 0.5:
        write_tree(root, ["figure.png"])
    write_tree(root, [*paths, *(path for path, (_, label) in zip(inputs, records, strict=True) if label)])
    assert_expected_splits(root, records, paths, condition=ImageCondition())


def check_arbitrary_tree(root, rng):
    """No intended layout: the result is an InputError, or else complete and without a leak."""
    names = ["train", "test", "Val", "images", "cat", "dog", "test_set"]
    paths = ["/".join([*rng.choices(names, k=rng.randint(0, 3)), f"{index}.png"]) for index in range(rng.randint(2, 7))]
    try:
        train, _ = load_labels(write_tree(root, paths), paths)
    except InputError:
        return False
    for path, label in train.items():
        directories = path.split("/")[:-1]
        assert label in directories
        # Only inside an explicit train directory can a directory named test be a class or part of one.
        if held_out_indices := [index for index, name in enumerate(directories) if name in ("test", "Val", "test_set")]:
            assert "train" in directories[: held_out_indices[0]]
    assert_accounted(root)
    return True


@pytest.fixture
def check_seed(tmp_path, monkeypatch):
    """Return a function that runs a check on one seed, in its own directory and with its own cache."""

    def run_check(check, seed):
        monkeypatch.setenv("CGAN_CACHE", str(tmp_path / f"cache-{seed}"))
        return check(tmp_path / str(seed), random.Random(seed))

    return run_check


@pytest.mark.parametrize("check_layout", [check_class_directories, check_tables, check_pairs])
def test_generated_layout_gives_its_labels_and_splits(check_seed, check_layout):
    for seed in range(25):
        check_seed(check_layout, seed)


def test_arbitrary_tree_is_rejected_or_read_without_loss_or_leak(check_seed):
    assert sum(check_seed(check_arbitrary_tree, seed) for seed in range(100)) >= 12
