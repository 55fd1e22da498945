"""The output of `generate`, read back with the third-party libraries that load each format."""

import hashlib
import json
import shutil
from fractions import Fraction
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cgan_data.loading.dataset import load_dataset
from cgan_data.loading.split import SplitRule
from cgan_serve import InputError, Manifest, Sampler, generate
from cgan_serve.generation.counts import _resolve_explicit_counts
from cgan_serve.generation.interleave import interleave_labels
from cgan_serve.model_file.metadata import Noise
from tests.support.networks import get_max_pixel_difference, read_directory_files, replace_metadata
from tests.support.paths import STORED

FORMATS = ["folder", "parquet", "webdataset", "npz"]
CLASS_NAMES = {
    "numbers": [str(number) for number in range(12)],
    "special_characters": ["a/b", "..", "=1+1", "Café", "cat", "Cat", "x,y=2", "../up", "/root", "test", "CON", "data"],
    # These sort into label order and are valid directory names, but some readers take them for splits.
    "splits": [
        "[a]",
        "a.testing",
        "dev2",
        "manifest.json",
        "my_eval",
        "ship",
        "test tube",
        "train",
        "trains",
        "val",
        "valid-x",
        "x.zip",
    ],
}


@pytest.fixture(scope="module")
def twelve_class_model(tmp_path_factory):
    import torch

    from cgan_export import export
    from tests.support.networks import ResNet, calibrate_batch_norm

    torch.manual_seed(0)
    return export(
        calibrate_batch_norm(ResNet(classes=12)), tmp_path_factory.mktemp("twelve") / "m.onnx", z_dim=8, classes=12
    ).path


def load_hugging_face_dataset(out, *builder, **options):
    import datasets

    splits = datasets.load_dataset(*builder, cache_dir=str(out.parent / "cache"), **options)
    assert list(splits) == ["train"]
    return splits["train"]


def read_class_directories(out):
    """`imagefolder` numbers only the non-empty directories, so the labels are derived from its label names."""
    directories, rows = sorted(path.name for path in out.iterdir() if path.is_dir()), {}
    data = load_hugging_face_dataset(out, "imagefolder", data_dir=str(out))
    for row in data:
        rows[Path(row["image"].filename).name] = (
            row["image"],
            directories.index(data.features["label"].int2str(row["label"])),
        )
    return *zip(*(rows[name] for name in sorted(rows)), strict=True), Manifest.read(out).spec.classes


def read_parquet(out):
    data = load_hugging_face_dataset(out, str(out))
    assert len(load_hugging_face_dataset(out, "parquet", data_dir=str(out))) == len(data)
    return data["image"], data["label"], data.features["label"].names


def read_webdataset(out):
    data = webdataset.WebDataset(sorted(map(str, out.glob("*.tar"))), shardshuffle=False)
    assert len(load_hugging_face_dataset(out, "webdataset", data_dir=str(out))) == sum(Manifest.read(out).spec.counts)
    return *zip(*data.decode("pil").to_tuple("png;jpg;webp", "cls"), strict=True), Manifest.read(out).spec.classes


def read_npz(out):
    parts = [np.load(path) for path in sorted(out.glob("*.npz"))]
    return *(np.concatenate([part[key] for part in parts]) for key in ("images", "labels")), parts[-1]["classes"]


READERS = {"folder": read_class_directories, "parquet": read_parquet, "webdataset": read_webdataset, "npz": read_npz}


def read_dataset(out, data_format):
    images, labels, classes = READERS[data_format](out)
    return np.stack([np.asarray(image) for image in images]), list(labels), list(classes)


@pytest.mark.parametrize(
    ("data_format", "name_set"), [*product(FORMATS, ["numbers", "special_characters"]), ("folder", "splits")]
)
def test_every_image_reads_back_with_its_models_class(twelve_class_model, tmp_path, data_format, name_set):
    names = CLASS_NAMES[name_set]
    (model := tmp_path / "m.onnx").write_bytes(replace_metadata(twelve_class_model, classes=tuple(names)))
    counts = {name: label * 7 % 12 for label, name in enumerate(names)}  # The first class has no images.
    result = generate(model, tmp_path / "out", counts=counts, format=data_format, part_size=25, seed=4, truncation=1.5)
    assert result.counts == counts and result.complete and result.generated_count == 66
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "out"]
    images, labels, classes = read_dataset(tmp_path / "out", data_format)
    assert classes == names and np.bincount(labels).tolist() == list(counts.values())
    assert get_max_pixel_difference(images, Sampler(model).sample(labels, seed=4, truncation=1.5)) <= 1


@pytest.mark.parametrize(("image_format", "max_mean_error"), [("jpeg", 4), ("webp", 0.01)])
@pytest.mark.parametrize("data_format", FORMATS[:3])
def test_jpeg_and_webp_decode_to_sampled_images(model, sampler, tmp_path, data_format, image_format, max_mean_error):
    generate(model, tmp_path / "out", n=10, format=data_format, image_format=image_format, seed=1)
    images, labels, _ = read_dataset(tmp_path / "out", data_format)
    assert (
        labels == [0, 1, 2] * 3 + [0]
        and np.abs(images - sampler.sample(labels, seed=1).astype(int)).mean() < max_mean_error
    )


@pytest.mark.parametrize("data_format", FORMATS)
def test_bytes_depend_on_seed_and_not_on_thread_count(model, tmp_path, data_format):
    options = {"n": 1500, "format": data_format, "part_size": 700}
    seed = generate(model, tmp_path / "a", threads=1, **options).seed
    generate(model, tmp_path / "b", seed=seed, threads=3, **options)
    generate(model, tmp_path / "c", **options)
    assert read_directory_files(tmp_path / "a") == read_directory_files(tmp_path / "b")
    assert set(read_directory_files(tmp_path / "a").values()).isdisjoint(read_directory_files(tmp_path / "c").values())


@pytest.mark.parametrize("data_format", FORMATS)
def test_manifest_has_checksums_and_regenerates_images(model, sampler, tmp_path, data_format):
    (truncated_model := tmp_path / "m.onnx").write_bytes(replace_metadata(model, noise=Noise(truncation=0.1)))
    out = tmp_path / "out"
    generate(truncated_model, out, counts={"dog": 30, 2: 11}, format=data_format, part_size=20, truncation=np.inf)
    manifest = json.loads((out / "manifest.json").read_text())
    assert (
        manifest["synthetic"]
        and manifest["complete"]
        and manifest["counts"] == [0, 30, 11]
        and len(manifest["checksums"]) == 3
    )
    image_paths = sorted(out.glob("*/*.png"), key=lambda path: path.name)
    for entry in manifest["checksums"]:
        files = [out / entry["file"]] if "file" in entry else image_paths[entry["start"] : entry["stop"]]
        assert hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() == entry["sha256"]
    images, labels, _ = read_dataset(out, data_format)
    regenerated = Manifest.read(out).remake(truncated_model, 17, 9)
    assert get_max_pixel_difference(regenerated[0], images[17:26]) <= 1 and regenerated[1].tolist() == labels[17:26]
    with pytest.raises(InputError, match="did not generate"):
        Manifest.read(out).remake(model, 0)


def test_model_may_be_bytes_or_a_hub_url(model, tmp_path, monkeypatch):
    monkeypatch.setattr("cgan_serve.model_file.container.download_model", {"hf://owner/repo/m.onnx": model}.get)
    for name, source in {"path": model, "bytes": model.read_bytes(), "hub": "hf://owner/repo/m.onnx"}.items():
        generate(source, tmp_path / name, n=3, format="npz", seed=1, threads=1)
        assert read_directory_files(tmp_path / name) == read_directory_files(tmp_path / "path")
        assert Manifest.read(tmp_path / "path").remake(source, 1, 2)[1].tolist() == [1, 2]


def test_version_1_dataset_is_readable():
    """Never regenerate the stored dataset. Add another one for a new manifest format."""
    images, labels = Manifest.read(STORED / "v1-set").remake(STORED / "v1-resnet.onnx", 0, 7)
    stored = read_dataset(STORED / "v1-set", "npz")
    assert get_max_pixel_difference(images, stored[0]) <= 1 and labels.tolist() == stored[1]


@pytest.mark.parametrize(
    ("name", "directories", "remaining_count"),
    [
        ("v1-directory-set", ["test tube", "train"], 0),
        ("v1-unfinished-set", ["test tube", "train"], 2),
        ("v3-set", ["0_tes%74 tube", "1_trai%6E"], 0),
    ],
)
def test_stored_directory_output_resumes_and_is_repaired_and_replaced(tmp_path, name, directories, remaining_count):
    model, out = STORED / "split-names.onnx", shutil.copytree(STORED / name, tmp_path / "out")
    options = {"n": 4, "part_size": 2, "threads": 1}
    result = generate(model, out, **options)
    assert (result.seed, result.generated_count, result.complete) == (1, remaining_count, True)
    paths = [out / directories[index % 2] / f"{index:09}.png" for index in range(4)]
    assert sorted(out.glob("*/*")) == sorted(paths)
    paths[0].write_bytes(b"user data")
    paths[3].unlink()
    (backup,) = generate(model, out, seed=1, force=True, **options).backups
    assert (out / backup).read_bytes() == b"user data"
    images = np.stack([np.asarray(Image.open(path)) for path in paths])
    assert get_max_pixel_difference(images, Manifest.read(out).remake(model, 0, 4)[0]) <= 1
    assert load_dataset(out).classes == ("test tube", "train")
    assert generate(model, out, seed=2, force=True, **options).backups == [backup]
    assert sorted(path.name for path in out.glob("*/")) == ["0_tes%74 tube", "1_trai%6E"]


def test_force_backs_up_a_whole_modified_part_that_has_no_file_checksums(tmp_path):
    out = shutil.copytree(STORED / "v1-directory-set", tmp_path / "out")
    (out / "train/000000003.png").write_bytes(b"user data")
    expected = {b"user data", (out / "test tube/000000002.png").read_bytes()}
    backups = generate(STORED / "split-names.onnx", out, n=2, force=True).backups
    assert {(out / name).read_bytes() for name in backups} == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cgan_manifest": 99}, "Upgrade"),
        ({"image_format": "/../x"}, "is corrupt"),
        ({"parts": 0}, "is corrupt"),
        ({"folders": ["a", "b", "../c"]}, "is corrupt"),
        ({"folders": ["a", "b", 3]}, "is corrupt"),
        ({"checksums": [{"bytes": 1, "sha256": "", "file_crc32": "AAAAAA=="}]}, "must have 3 entries"),
    ],
)
def test_newer_or_corrupt_manifest_is_rejected_even_with_force(model, tmp_path, change, message):
    generate(model, tmp_path, n=3)
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    previous_files = read_directory_files(tmp_path)
    with pytest.raises(InputError, match=message):
        generate(model, tmp_path, n=4, force=True)
    assert read_directory_files(tmp_path) == previous_files


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9).filter(sum), st.data())
def test_interleaving_is_exact_proportional_and_independent_of_start(counts, data):
    total = sum(counts)
    labels = interleave_labels(counts, 0, total)
    assert np.bincount(labels, minlength=len(counts)).tolist() == counts
    start = data.draw(st.integers(0, total - 1))
    stop = data.draw(st.integers(start + 1, total))
    assert (interleave_labels(counts, start, stop) == labels[start:stop]).all()
    for count, prefix_count in zip(counts, np.bincount(labels[:stop], minlength=len(counts)), strict=True):
        fraction = Fraction(count, total)
        assert abs(prefix_count - stop * fraction) <= 1 + fraction * (len(counts) / 2 + 1)


@given(st.integers(1, 10**9), st.integers(1, 1000), st.floats(0, 1))
def test_even_counts_give_round_robin_labels_at_any_size(total, class_count, position):
    counts = [len(range(label, total, class_count)) for label in range(class_count)]
    indices = np.arange(start := int(position * (total - 1)), min(start + 2000, total))
    assert (interleave_labels(counts, start, indices[-1] + 1) == indices % class_count).all()


@given(
    st.dictionaries(
        st.sampled_from(CLASS_NAMES["special_characters"][:6] + CLASS_NAMES["numbers"]), st.integers(0, 999), min_size=1
    ),
    st.sampled_from([",", ", "]),
)
def test_counts_are_parsed_with_special_characters_in_class_names(counts, separator):
    classes = CLASS_NAMES["special_characters"] + CLASS_NAMES["numbers"]
    text = separator.join(f"{name}={count}" for name, count in counts.items())
    assert _resolve_explicit_counts(classes, text) == tuple(counts.get(name, 0) for name in classes)


def test_balance_oversamples_training_split_and_uses_its_directory_names(model, color_directory, tmp_path):
    for path in sorted((color_directory / "blue").iterdir())[10:]:
        path.unlink()
    (renamed_model := tmp_path / "m.onnx").write_bytes(replace_metadata(model, classes=("blue", "green", "red")))
    with pytest.raises(InputError, match="only one has 'green'"):
        generate(renamed_model, tmp_path / "out", balance=color_directory)
    (color_directory / "green").mkdir()
    Image.new("RGB", (16, 16), "green").save(color_directory / "green/a.png")
    real_counts = load_dataset(color_directory).counts
    assert list(generate(renamed_model, tmp_path / "out", balance=color_directory).counts.values()) == [
        max(real_counts) - n for n in real_counts
    ]
    assert sorted(path.name for path in (tmp_path / "out").glob("*/")) == ["blue", "green", "red"]

    # An output directory inside the data does not change the counts of a repeated call.
    first, second = (generate(renamed_model, color_directory / "synthetic", balance=color_directory) for _ in range(2))
    assert first.counts == second.counts and second.generated_count == 0

    arrays = np.zeros((6, 16, 16, 3), np.uint8) + 9, ["0", "0", "0", "dog", "dog", "cat"]
    assert generate(model, tmp_path / "by-name", balance=arrays).counts == {"cat": 2, "dog": 1, "0": 0}
    with pytest.raises(InputError, match="already balanced"):
        generate(model, tmp_path / "even", balance=(arrays[0][:3], ["0", "dog", "cat"]))


def test_balance_uses_the_models_split_rule_at_any_image_size_and_writes_no_cache(model, tmp_path, monkeypatch):
    monkeypatch.setenv("CGAN_CACHE", str(tmp_path / "cache"))
    images = np.random.default_rng(0).integers(0, 256, (70, 24, 40, 3), np.uint8)
    np.savez(tmp_path / "data.npz", images=images, labels=["cat"] * 40 + ["dog"] * 20 + ["0"] * 10)
    model_content = replace_metadata(model, fingerprint="0" * 64, split_rule=SplitRule(holdout=0.5).to_dict())
    (tmp_path / "m.onnx").write_bytes(model_content)
    result = generate(tmp_path / "m.onnx", tmp_path / "out", balance=tmp_path / "data.npz")
    assert result.counts == {"cat": 0, "dog": 10, "0": 15} and not read_directory_files(tmp_path / "cache")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of n"),
        ({"n": 3, "per_class": 1}, "exactly one of n"),
        ({"n": 0}, "n must be .* from 1 to 1,000,000,000"),
        ({"per_class": 10**9}, "per_class must be .* from 1 to 333,333,333"),
        ({"counts": "cat=1,000,dog=2"}, "Unknown class"),
        ({"counts": "cat=-1"}, "cat=100"),
        ({"counts": "cat=1,cat=2"}, "two entries"),
        ({"counts": {"0": 1, 2: 1}}, "two entries"),
        ({"counts": "cat=0"}, "sum of the counts"),
        ({"n": 3, "format": "tar"}, "Unknown format"),
        ({"n": 3, "image_format": "jpg"}, "Did you mean 'jpeg'"),
        ({"n": 3, "format": "npz", "image_format": "jpeg"}, "raw pixels"),
        ({"n": 3, "shard": (0, 2)}, "requires a seed"),
        ({"n": 3, "shard": (2, 2), "seed": 1}, "from 0 to 1"),
        ({"n": 3, "shard": (0, 4), "seed": 1}, "4 shards"),
        ({"n": 10**6, "part_size": 1}, "larger part size"),
    ],
)
def test_invalid_arguments_write_nothing(model, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        generate(model, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
