"""`generate(include_real=True)`: what it writes, what it rejects, and how cgan reads its output back."""

import json
import shutil
from base64 import b64encode
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cgan_data.loading.dataset import load_dataset
from cgan_data.loading.split import SplitRule
from cgan_serve import InputError, Manifest, generate
from cgan_serve.generation.interleave import ImageOrder
from cgan_serve.model_file.container import ModelFile
from tests.serve.generation.support import FORMATS, classify, load_hugging_face_splits, read_split
from tests.support.networks import get_max_pixel_difference, read_directory_files, replace_metadata
from tests.support.paths import STORED

CLASSES = ("cat", "dog", "0")
OPTIONS = {"include_real": True, "seed": 1, "threads": 1}


def list_labeled_images(images, labels, classes=CLASSES):
    return sorted((classes[label], image.tobytes()) for image, label in zip(images, labels, strict=True))


def load_labeled_images(data, **options):
    dataset = load_dataset(data, shape=(16, 16, 3), threads=1, **options)
    return list_labeled_images(dataset.images, dataset.labels, dataset.classes)


@pytest.fixture(scope="module", params=FORMATS)
def generated(request, photo_model, photos, classifier, tmp_path_factory):
    """The directory and the format of a dataset with real images, probabilities and rejected draws."""
    out = tmp_path_factory.mktemp(request.param) / "out"
    options = {"format": request.param, "part_size": 20, "classifier": classifier, "min_confidence": 0.4}
    result = generate(photo_model, out, balance=photos, **options, **OPTIONS)
    assert (result.counts, result.images) == ({"cat": 0, "dog": 6, "0": 9}, 43)
    assert (result.real_counts, result.test_counts) == ({"cat": 12, "dog": 6, "0": 3}, {"cat": 4, "dog": 2, "0": 1})
    return out, request.param


def test_splits_have_the_images_that_training_saw_and_did_not_see(generated, photo_model, photos, classifier):
    train, test, rule = read_split(*generated, "train"), read_split(*generated, "test"), SplitRule(holdout=0.25)
    is_synthetic = train["synthetic"]
    assert np.bincount(train["label"]).tolist() == [12, 12, 12] and not test["synthetic"].any()
    real_images = list_labeled_images(train["image"][~is_synthetic], train["label"][~is_synthetic])
    assert real_images == load_labeled_images(photos, split_rule=rule)
    test_images = list_labeled_images(test["image"], test["label"])
    assert test_images == load_labeled_images(photos, split_rule=rule, held_out=True)
    for split in (train, test):
        assert np.allclose(split["probabilities"], classify(classifier, split["image"]), atol=1e-4)
    assert train["probabilities"][is_synthetic, train["label"][is_synthetic]].min() >= 0.4
    images, labels = Manifest.read(generated[0]).remake(photo_model, 2, 13)
    assert get_max_pixel_difference(images, train["image"][is_synthetic][2:]) <= 1
    assert labels.tolist() == train["label"][is_synthetic][2:].tolist()


@pytest.mark.parametrize("generated", FORMATS[:3], indirect=True)
def test_hugging_face_splits_load_into_a_data_loader(generated):
    out, data_format = generated
    builder, image_key = {"folder": ("imagefolder", "image"), "parquet": ("parquet", "image")}.get(
        data_format, ("webdataset", "png")
    )
    splits = load_hugging_face_splits(out, builder, data_dir=str(out))
    assert splits.num_rows == {"train": 36, "test": 7}
    for split in splits.with_format("torch").values():
        batch = next(iter(torch.utils.data.DataLoader(split, batch_size=5, shuffle=True)))
        assert batch[image_key].shape == (5, 3, 16, 16)
        if data_format != "folder":
            fields = batch.get("json", batch)
            assert fields["probabilities"].shape == (5, 3) and fields["synthetic"].dtype == torch.bool


def test_cgan_reads_both_splits_back_with_their_class_names(generated, photo_model, tmp_path):
    for split in ("train", "test"):
        stored = read_split(*generated, split)
        expected = list_labeled_images(stored["image"], stored["label"])
        assert load_labeled_images(generated[0], held_out=split == "test") == expected
    assert "15 training images are synthetic" in load_dataset(generated[0], threads=1).summary()
    with pytest.raises(InputError, match="already balanced"):
        generate(photo_model, tmp_path / "out", balance=generated[0])
    with pytest.raises(InputError, match="15 synthetic training images"):
        generate(photo_model, tmp_path / "out", balance=generated[0], trust_split=True, **OPTIONS)


def test_synthetic_images_are_not_held_out_without_the_manifest(generated, tmp_path):
    out, data_format = generated
    train = read_split(out, data_format, "train")
    synthetic_images = {image.tobytes() for image in train["image"][train["synthetic"]]}
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns("test*", "manifest.json"))
    sources = [copy, load_hugging_face_splits(out, str(out))["train"]] if data_format == "parquet" else [copy]
    for data in sources:
        held_out = {image for _, image in load_labeled_images(data, holdout=0.34, held_out=True)}
        assert len(held_out) == 7 and held_out.isdisjoint(synthetic_images)


def test_synthetic_images_in_a_test_split_are_ignored(photo_model, photos, tmp_path):
    generate(photo_model, tmp_path, balance=photos, format="npz", part_size=18, **OPTIONS)
    (tmp_path / "train-00001.npz").rename(tmp_path / "test-00001.npz")
    is_synthetic = np.load(tmp_path / "test-00001.npz")["synthetic"]
    held_out = load_dataset(tmp_path, held_out=True)
    assert len(held_out.labels) == 7 + (~is_synthetic).sum()
    assert f"{is_synthetic.sum()} ignored rows (synthetic" in held_out.summary()


def test_holding_out_from_a_wholly_synthetic_dataset_is_reported(model, tmp_path, capsys):
    generate(model, tmp_path, n=12, format="npz", seed=1, threads=1)
    assert "All images are synthetic" in load_dataset(tmp_path, holdout=0.25).summary()
    load_dataset(tmp_path, holdout=0.25, held_out=True)
    assert "its 3 held-out images are synthetic" in capsys.readouterr().err


def test_images_generated_into_real_class_directories_are_not_held_out(model, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    (path := tmp_path / "m.onnx").write_bytes(replace_metadata(model, classes=sorted(CLASSES)))
    generate(path, data, per_class=8, force=True, threads=1)
    expected = load_labeled_images(photos, holdout=0.25, held_out=True)
    assert load_labeled_images(data, holdout=0.25, held_out=True) == expected


def test_real_images_do_not_change_the_synthetic_ones(photo_model, photos, tmp_path):
    generate(photo_model, tmp_path / "mixed", balance=photos, format="npz", **OPTIONS)
    generate(photo_model, tmp_path / "plain", balance=photos, format="npz", seed=1, threads=1)
    mixed, plain = (read_split(tmp_path / name, "npz", "train") for name in ("mixed", "plain"))
    assert list(mixed) == ["image", "label", "synthetic"] and list(plain) == ["image", "label"]
    assert get_max_pixel_difference(mixed["image"][mixed["synthetic"]], plain["image"]) <= 1


@given(*[st.lists(st.integers(0, 30), min_size=3, max_size=3).filter(sum)] * 3, st.data())
def test_rows_mix_real_and_synthetic_images_evenly_and_have_each_index_once(synthetic, real, test, data):
    order = ImageOrder(tuple(synthetic), tuple(real), tuple(test))
    boundaries = sorted({0, data.draw(st.integers(0, order.train_count)), order.train_count, order.image_count})
    labels = np.full(order.image_count, -1)
    for rows in (range(*pair) for pair in pairwise(boundaries)):
        indices = order.get_indices(rows)
        labels[indices] = order.get_labels(indices)
        synthetic_indices = indices[indices < sum(synthetic)].tolist()
        assert synthetic_indices == list(order.get_synthetic_indices(rows))
        if rows.start < order.train_count:
            assert abs(len(synthetic_indices) - len(rows) * sum(synthetic) / order.train_count) < 1
    groups = np.split(labels, [sum(synthetic), order.train_count])
    assert [np.bincount(group, minlength=3).tolist() for group in groups] == [synthetic, real, test]


@pytest.mark.parametrize("data_format", ["folder", "parquet"])
def test_shards_repair_and_replacement_give_the_same_files(photo_model, photos, classifier, tmp_path, data_format):
    options = {"balance": photos, "format": data_format, "part_size": 6, "classifier": classifier} | OPTIONS
    out, other = tmp_path / "out", tmp_path / "other"
    assert [generate(photo_model, out, shard=(index, 2), **options).complete for index in (1, 0)] == [False, True]
    expected = read_directory_files(out)
    generate(photo_model, other, n=4, seed=2, threads=1)
    for index in (0, 1):
        generate(photo_model, other, shard=(index, 2), force=True, **options)
    assert read_directory_files(other) == expected

    (out / max(name for name in expected if "test" in name)).unlink()
    assert 0 < sum(generate(photo_model, out, shard=(i, 2), force=True, **options).generated_count for i in (1, 0)) < 7
    assert read_directory_files(out) == expected
    generate(photo_model, out, n=3, format="npz", force=True, threads=1)
    assert sorted(path.name for path in out.iterdir()) == ["manifest.json", "train-00000.npz"]


def test_data_that_the_model_was_not_trained_on_needs_trust_split(model, photo_model, photos, tmp_path):
    other_photos, out = shutil.copytree(photos, tmp_path / "photos"), tmp_path / "out"
    for index in range(6):
        (other_photos / f"cat/{index}.png").unlink()
    incomplete_lineage = {"ancestors": [], "ancestor_hashes": "", "is_complete": False}
    (fine_tuned := tmp_path / "m.onnx").write_bytes(replace_metadata(photo_model, lineage=incomplete_lineage))
    for path, data, message in [
        (photo_model, other_photos, "trained on other images"),
        (model, photos, "does not record its training images"),
        (fine_tuned, photos, "fine-tuned from a checkpoint"),
    ]:
        with pytest.raises(InputError, match=f"{message}.*--trust-split"):
            generate(path, out, balance=data, **OPTIONS)
    with pytest.raises(InputError, match="is the real dataset"):
        generate(photo_model, other_photos, balance=other_photos, trust_split=True, force=True, **OPTIONS)
    assert not out.exists()
    generate(photo_model, out, balance=other_photos, trust_split=True, **OPTIONS)
    assert json.loads((out / "manifest.json").read_text())["real"]["split_verified"] is False
    with pytest.raises(InputError, match="differs in: counts, real images"):
        generate(photo_model, out, balance=photos, **OPTIONS)


def test_test_split_omits_training_images_of_the_model_and_its_ancestors(model, tmp_path, capsys):
    images = np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), np.uint8)
    data, path = tmp_path / "data.npz", tmp_path / "m.onnx"
    np.savez(data, x_train=images[:5], y_train=[0, 0, 0, 1, 2], x_test=images[4:], y_test=[2, 0, 0, 1], classes=CLASSES)
    ancestor_hashes = b64encode(load_dataset(data, held_out=True).hashes[1].astype("<u8").tobytes()).decode()
    lineage = {"ancestors": [], "ancestor_hashes": ancestor_hashes, "is_complete": True}
    record = {"fingerprint": load_dataset(data).fingerprint, "split_rule": SplitRule().to_dict(), "lineage": lineage}
    path.write_bytes(replace_metadata(model, **record))
    generate(ModelFile.read(path), tmp_path / "out", balance=data, format="npz", **OPTIONS)
    assert np.array_equal(read_split(tmp_path / "out", "npz", "test")["image"], images[6:])
    messages = capsys.readouterr().err
    assert "omits 2 held-out images" in messages and "no images of '0'" in messages


def test_data_without_held_out_images_gives_no_test_split(model, tmp_path, capsys):
    data = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8), ["cat", "cat", "dog", "0"]
    rule = SplitRule(holdout=0)
    record = {"fingerprint": load_dataset(data, split_rule=rule).fingerprint, "split_rule": rule.to_dict()}
    (path := tmp_path / "m.onnx").write_bytes(replace_metadata(model, **record))
    assert generate(path, tmp_path / "out", balance=data, **OPTIONS).images == 6
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["manifest.json", "train"]
    assert "no test split" in capsys.readouterr().err


def test_command_reports_the_composition(run_cgan_in_process, photo_model, photos, classifier):
    options = ["--include-real", "--classifier", classifier, "--min-confidence", 0.4, "--threads", 1]
    lines = run_cgan_in_process("generate", photo_model, "-o", "out", "--balance", photos, *options).out.splitlines()
    assert lines[0].startswith("Wrote out: 43 images of 3 classes") and lines[3].startswith("--min-confidence rejected")
    assert lines[1:3] == ["train: 21 real, and 15 synthetic of 2 classes ('dog', '0')", "test: 7 real"]


def test_version_4_dataset_is_readable():
    """Never regenerate the stored dataset. Add another one for a new manifest format."""
    manifest, train = Manifest.read(STORED / "v4-set"), read_split(STORED / "v4-set", "npz", "train")
    images, labels = manifest.remake(STORED / "v1-resnet.onnx", 0, train["synthetic"].sum())
    assert manifest.get_redraw_counts(0).any() and labels.tolist() == train["label"][train["synthetic"]].tolist()
    assert get_max_pixel_difference(images, train["image"][train["synthetic"]]) <= 1
    assert load_dataset(STORED / "v4-set", held_out=True).counts == list(manifest.spec.real.test_counts)
