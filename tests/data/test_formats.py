"""Every dataset format gives the same images with the same class names."""

import csv
import io
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cgan_base.errors import InputError
from cgan_cli.commands.info import info
from cgan_data.formats import directories
from cgan_data.images import decoding, parallel
from cgan_data.loading.dataset import load_dataset
from cgan_data.structure.file_tree import list_files
from cgan_serve import Manifest, generate
from tests.support.networks import replace_metadata
from tests.support.trees import get_labeled_images

PIXELS = np.random.default_rng(0).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
NAMES = ["Café", "猫"]
LABELS = np.arange(12) % 2
SPLITS = {"train": range(8), "test": range(8, 12)}
ROWS = [
    (f"{split}/{NAMES[row % 2]}/{row}.png", NAMES[row % 2], split) for split, rows in SPLITS.items() for row in rows
]


def get_expected_images(rows, names=NAMES):
    return {(PIXELS[row].tobytes(), names[row % 2]) for row in rows}


@pytest.fixture
def directory(tmp_path):
    for pixels, (file, _, _) in zip(PIXELS, ROWS, strict=True):
        (tmp_path / "dataset" / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "dataset" / file)
    return tmp_path / "dataset"


def convert_to_zip(directory):
    (directory.parent / "__MACOSX").mkdir()
    (directory / "train/.DS_Store").touch()
    with zipfile.ZipFile(directory.with_suffix(".ZIP"), "w") as archive:
        for path in [directory.parent / "__MACOSX", *directory.rglob("*")]:
            archive.write(path, path.relative_to(directory.parent))
    return directory.with_suffix(".ZIP")


def convert_to_tar(directory):
    return shutil.make_archive(directory, "gztar", directory)


def convert_to_csv(directory):
    (directory.parent / "t.csv").write_text(
        "file,label,split\n" + "".join(f"dataset/{','.join(row)}\n" for row in ROWS)
    )
    return directory.parent / "t.csv"


def convert_to_json_lines(directory):
    lines = (json.dumps(dict(zip(("file_name", "label", "split"), row, strict=True))) for row in ROWS)
    (directory / "metadata.jsonl").write_text("\n".join(lines))
    return directory


def convert_to_parquet(directory):
    import datasets

    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    for split, rows in SPLITS.items():
        images = [{"bytes": (directory / ROWS[row][0]).read_bytes()} for row in rows]
        dataset = datasets.Dataset.from_dict({"img": images, "label": LABELS[rows]}, features)
        dataset.to_parquet(directory.parent / f"hub/data/{split}-00000-of-00001.parquet")
    return directory.parent / "hub"


def convert_to_webdataset(directory):
    (shards := directory.parent / "shards").mkdir()
    for split, rows in SPLITS.items():
        with webdataset.TarWriter(str(shards / f"set-{split}-000.tar")) as writer:
            for row in rows:
                writer.write({"__key__": f"a.b/{row}", "png": PIXELS[row], "cls": NAMES[row % 2].encode(), "json": {}})
    return shards


def convert_to_cifar(directory):
    (batches := directory.parent / "cifar-10-batches-bin").mkdir()
    records = np.column_stack([LABELS.astype(np.uint8), PIXELS.transpose(0, 3, 1, 2).reshape(12, -1)])
    for name, rows in (("data_batch_1", range(5)), ("data_batch_2", range(5, 8)), ("test_batch", range(8, 12))):
        records[rows].tofile(batches / f"{name}.bin")
    (batches / "batches.meta.txt").write_text("\n".join(NAMES) + "\n\n")
    return shutil.make_archive(batches, "gztar", batches.parent, batches.name)


@pytest.mark.parametrize(
    "convert",
    [
        str,
        convert_to_zip,
        convert_to_tar,
        convert_to_csv,
        convert_to_json_lines,
        convert_to_parquet,
        convert_to_webdataset,
        convert_to_cifar,
    ],
)
def test_each_format_gives_the_same_images_and_split(directory, convert, capsys):
    fingerprint, path = load_dataset(directory).fingerprint, convert(directory)
    assert get_labeled_images(load_dataset(path)) == get_expected_images(range(8))
    assert get_labeled_images(load_dataset(path, held_out=True)) == get_expected_images(range(8, 12))
    info(str(path), as_json=True)
    assert json.loads(capsys.readouterr().out)["fingerprint"] == fingerprint


def test_stylegan_layout_with_nonconsecutive_labels(directory):
    (directory / "dataset.json").write_text(
        json.dumps({"labels": [[row[0], 10 - i % 2 * 8] for i, row in enumerate(ROWS)]})
    )
    for path in (directory, shutil.make_archive(directory, "zip", directory)):
        dataset = load_dataset(path)
        held_out = load_dataset(path, held_out=True)
        assert dataset.classes == ("2", "10")
        assert get_labeled_images(dataset) | get_labeled_images(held_out) == get_expected_images(range(12), ["10", "2"])
    (directory / "dataset.json").write_text('{"labels": null}')
    with pytest.raises(InputError, match="no labels"):
        load_dataset(directory)


class PillowDataset(torch.utils.data.Dataset):
    classes = NAMES

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return Image.fromarray(PIXELS[index]), index % 2


def test_arrays_of_any_dtype_and_torch_datasets_give_the_same_images():
    reference, names = load_dataset((PIXELS, np.take(NAMES, LABELS))), np.take(NAMES, LABELS)
    channels_first = PIXELS.transpose(0, 3, 1, 2)
    tensors = torch.utils.data.TensorDataset(torch.tensor(channels_first) / 127.5 - 1, torch.tensor(LABELS + 1))
    arrays = [
        PIXELS / 255,
        channels_first.astype(np.float32),
        PIXELS.astype(int),
        np.rint(PIXELS * (4095 / 255)).astype(np.uint16),
    ]
    for source in (PillowDataset(), *((images, names) for images in arrays)):
        assert get_labeled_images(load_dataset(source)) == get_labeled_images(reference)
    dataset = load_dataset(tensors)
    assert dataset.fingerprint == reference.fingerprint and "-1 is read as black" in dataset.summary()


@pytest.mark.parametrize("data_format", ["folder", "parquet", "webdataset", "npz"])
def test_generated_dataset_loads_with_its_classes(model, tmp_path, data_format):
    (path := tmp_path / "m.onnx").write_bytes(replace_metadata(model, classes=("z/y", "none", "..")))
    generate(path, output_directory := tmp_path / "out", counts={0: 30, 2: 9}, format=data_format, part_size=10, seed=1)
    images, labels = Manifest.read(output_directory).remake(path, 0, 39)
    splits = load_dataset(output_directory), load_dataset(output_directory, held_out=True)
    assert splits[0].classes == ("z/y", "..") and sum(len(split.labels) for split in splits) == 39
    for split in splits:
        for image, label in zip(split.images, split.labels, strict=True):
            (row,) = np.flatnonzero(np.abs(images - image.astype(int)).max(axis=(1, 2, 3)) <= 1)
            assert labels[row] == 2 * label


cell_texts = st.text('ab ,;"é1', min_size=1, max_size=5).map(lambda text: f"x{text}y")


@given(
    st.lists(cell_texts, min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.data(),
)
def test_table_with_any_delimiter_line_ending_and_title_rows(tmp_path_factory, labels, delimiter, newline, draws):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline)
    writer.writerows(draws.draw(st.sampled_from([[], [["My photos", "", ""], []], [[f"sep={delimiter}"]]])))
    writer.writerow(draws.draw(st.sampled_from([["label", "n", "file"], [" Class ", "", "File Name"]])))
    for row, label in enumerate(labels):
        writer.writerows(
            [[f"{label} ", row, f"sub\\{row}.png"], *draws.draw(st.sampled_from([[], [[]], [["", "", ""]]]))]
        )
    (path := tmp_path_factory.mktemp("table") / "t.csv").write_bytes(
        text.getvalue().encode(draws.draw(st.sampled_from(["utf-8", "utf-8-sig"])))
    )
    raw_dataset = directories.read(list_files(path))
    assert [raw_dataset.classes[label] for label in raw_dataset.train.labels] == labels
    assert [image_file.name for image_file in raw_dataset.train.images] == [
        str(path.parent / f"sub/{row}.png") for row in range(len(labels))
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,cat", "header row"),
        (b"file,label,class\na.png,1,cat", "several columns"),
        (b"file,label\na.png,cat\nb.png,", "line 3, has no label"),
        (b"file,label\na.png,cat\nb.png,Cat", "is 'Cat' the class 'cat'"),
        (b"file,label\na.png,cat\nb.png,cat.", "is 'cat.' the class 'cat'"),
        (b"file,label\na.png,cat\n./a.png,dog", "two labels"),
        (b"file,label\na.png,cat, tabby", "too many cells"),
        (b"file,label,split\na.png,cat,train\nb.png,cat,extra", "'extra'"),
        (b"file,label\na.png,Caf\xe9", "CSV UTF-8"),
        (b"file,label\nmissing.png,cat", r"missing\.png \(No such file"),
    ],
)
def test_ambiguous_or_invalid_table_is_rejected(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "t.csv")


def test_labels_are_unicode_normalized(tmp_path):
    (tmp_path / "t.csv").write_text("file,label\na.png,Caf\u00e9\nb.png,Cafe\u0301", encoding="utf-8")
    assert directories.read(list_files(tmp_path / "t.csv")).classes == ("Café",)


@pytest.mark.parametrize("depth", [10, 12, 16])
def test_16_bit_images_share_one_inferred_bit_depth(tmp_path, depth):
    pixels_16_bit, directory = np.rint(PIXELS * ((2**depth - 1) / 255)).astype(np.uint16)[:, :20], tmp_path / "a"
    directory.mkdir()
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    opaque = np.dstack([pixels_16_bit[3], np.full((20, 32), 65535, np.uint16)])
    (directory / "0.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels_16_bit[0])))
    tifffile.imwrite(directory / "1.tif", pixels_16_bit[1], byteorder=">")
    Image.fromarray(np.rot90(pixels_16_bit[2, ..., 0]).copy()).save(directory / "2.png", exif=rotation_exif)
    (directory / "3.png").write_bytes(imagecodecs.png_encode(opaque))
    tifffile.imwrite(directory / "4.TIFF", np.rot90(pixels_16_bit[4, ..., 0]), extratags=[(0x0112, "H", 1, 6)])
    tifffile.imwrite(directory / "5.tif", pixels_16_bit[5, ..., 0] // 32)
    tifffile.imwrite(
        directory / "6.tif", pixels_16_bit[6].transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    )
    dataset, pixels_8_bit = load_dataset(tmp_path, holdout=0), PIXELS[:, :20]
    expected_images = [
        pixels_8_bit[0],
        pixels_8_bit[1],
        pixels_8_bit[2, ..., :1],
        pixels_8_bit[3],
        pixels_8_bit[4, ..., :1],
        pixels_8_bit[5, ..., :1] / 32,
        pixels_8_bit[6],
    ]
    assert f"{depth}-bit" in dataset.summary() and not dataset.resized_count
    assert [
        np.abs(image - np.float64(pixels)).max() <= 1
        for image, pixels in zip(dataset.images, expected_images, strict=True)
    ] == [True] * 7


def test_palette_cmyk_and_exif_rotated_images(tmp_path):
    (tmp_path / "a").mkdir()
    image, rotation_exif = Image.new("RGB", (16, 8), (200, 30, 60)), Image.Exif()
    rotation_exif[0x0112] = 8
    image.quantize().save(tmp_path / "a/0.gif")
    image.convert("CMYK").save(tmp_path / "a/1.JPG")
    for name in ("2.jpeg", "3.tif", "4.webp"):
        image.rotate(90, expand=True).save(tmp_path / "a" / name, exif=rotation_exif)
    dataset = load_dataset(tmp_path)
    assert (
        dataset.shape == (8, 16, 3) and not dataset.resized_count and np.abs(dataset.images - [200, 30, 60]).max() <= 4
    )


@pytest.mark.parametrize("name", ["../a/x.png", "/a/x.png", "link", "table"])
def test_archive_member_outside_the_archive_is_rejected(tmp_path, name):
    content = b"file,label\n../../x.png,a" if name == "table" else b""
    member = tarfile.TarInfo("labels.csv" if content else name)
    member.size = len(content)
    if name == "link":
        member.type, member.linkname = tarfile.SYMTYPE, "../.."
    with tarfile.open(tmp_path / "d.tar", "w") as tar, zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        tar.addfile(member, io.BytesIO(content))
        archive.writestr("..\\x.png" if name == "link" else member.name, content)
    for path in ("d.tar", "d.zip"):
        with pytest.raises(InputError, match="outside"):
            load_dataset(tmp_path / path)


@pytest.mark.parametrize("convert", [convert_to_zip, convert_to_tar, convert_to_parquet, convert_to_webdataset])
def test_truncated_archive_is_named_in_the_error(directory, convert):
    path = Path(convert(directory))
    file = next(path.rglob("*train*"), path)
    file.write_bytes(file.read_bytes()[:7000])
    with pytest.raises(InputError, match=file.name):
        load_dataset(path)


@pytest.mark.parametrize("convert", [str, convert_to_csv])
def test_images_are_decoded_once_until_a_file_changes(directory, convert, monkeypatch):
    path, decode, calls = convert(directory), decoding.decode, []
    monkeypatch.setattr(decoding, "decode", lambda *arguments: calls.append(1) or decode(*arguments))
    first, second = load_dataset(path), load_dataset(path)
    # The first image is decoded twice: once to detect color.
    assert (
        len(calls) == 9
        and get_labeled_images(second) == get_labeled_images(first)
        and isinstance(second.images.base, np.memmap)
    )
    stat = (file := directory / ROWS[0][0]).stat()
    Image.fromarray(PIXELS[11]).save(file)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (load_dataset(path).images[0] == PIXELS[11]).all() and get_labeled_images(first) == get_expected_images(
        range(8)
    )


def test_worker_processes_and_unwritable_cache_give_the_same_dataset(directory, monkeypatch):
    reference = load_dataset(directory)
    monkeypatch.setenv("CGAN_CACHE", str(directory / ROWS[0][0]))
    monkeypatch.setattr(parallel, "_MAX_SERIAL_FILES", 0)
    monkeypatch.setattr(parallel, "_CHUNK_FILES", 3)
    dataset = load_dataset(directory, threads=2)
    assert (dataset.images == reference.images).all() and dataset.fingerprint == reference.fingerprint


def test_split_directory_of_shards_is_case_insensitive(model, tmp_path):
    generate(model, tmp_path / "generated", n=30, format="parquet", seed=1)
    for name in ("lower/train", "upper/Train"):
        shutil.copytree(tmp_path / "generated/data", tmp_path / name)
    assert (
        get_labeled_images(load_dataset(tmp_path / "upper"))
        == get_labeled_images(load_dataset(tmp_path / "lower"))
        == get_labeled_images(load_dataset(tmp_path / "generated"))
    )
