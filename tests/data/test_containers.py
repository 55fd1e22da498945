"""Splits, labels and accounting in Parquet, npz and WebDataset files, and in Hugging Face datasets."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from cgan_base.errors import InputError
from cgan_data.conditions import VectorCondition
from cgan_data.images.encoding import encode_png
from cgan_data.loading.dataset import load_dataset
from cgan_data.loading.split import SplitRule
from tests.support.trees import count_items, load_labels, make_pixels, write_tree

TRAIN, VALIDATION, TEST = ({f"{split}{index}": str(index % 2) for index in range(4)} for split in "abc")
NAMES = [*TRAIN, *VALIDATION, *TEST]


def write_shard(path, names, labels, image_type=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    files = [encode_png(make_pixels(name)) for name in names]
    columns |= {} if labels is None else {"labels": labels}
    if path.suffix == ".parquet":
        parquet.write_table(pa.table({"img": pa.array(files, image_type), **columns}), path)
    elif path.suffix == ".npz":
        np.savez(path, images=list(map(make_pixels, names)), **columns)
    else:
        with tarfile.open(path, "w") as archive:
            for index, file in enumerate(files):
                for suffix, content in [(".png", file), *([(".cls", b"%d" % labels[index])] if labels else [])]:
                    member = tarfile.TarInfo(f"{index}{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("test_labels", [None, [-1] * 4, [0, 1] * 2])
@pytest.mark.parametrize(
    "pattern", ["cifar/{}-00000-of-00001.parquet", "default/{}/0000.parquet", "{}.npz", "blood_test-{}-0.tar"]
)
def test_validation_split_is_held_out_unless_the_test_split_has_labels(tmp_path, pattern, test_labels):
    for split, names, labels in [
        ("train", TRAIN, [0, 1] * 2),
        ("validation", VALIDATION, [0, 1] * 2),
        ("test", TEST, test_labels),
    ]:
        write_shard(tmp_path / pattern.format(split), names, labels)
    has_labels = test_labels == [0, 1] * 2
    assert load_labels(tmp_path, NAMES) == [TRAIN, TEST if has_labels else VALIDATION]
    assert count_items(load_dataset(tmp_path), "ignored" if has_labels else "unlabelled", "row") == 4
    if test_labels == [-1] * 4:
        train, held_out = load_labels(tmp_path, NAMES, split_rule=SplitRule.from_dict(None))
        assert train | held_out == TRAIN


@pytest.mark.parametrize("name", ["d.parquet", "d.npz"])
def test_split_column_in_a_container(tmp_path, name):
    write_shard(tmp_path / name, [*TRAIN, *TEST], [0, 1] * 4, split=["train"] * 4 + ["test"] * 4)
    assert load_labels(tmp_path / name, NAMES) == [TRAIN, TEST]


@pytest.mark.parametrize("image_type", [pa.large_binary(), pa.binary_view()])
def test_parquet_with_the_column_types_of_polars(tmp_path, image_type):
    labels = pa.array(list(TRAIN.values()), pa.large_string()).dictionary_encode()
    write_shard(tmp_path / "d.parquet", TRAIN, labels, image_type)
    assert load_labels(tmp_path / "d.parquet", NAMES, holdout=0) == [TRAIN, {}]


def test_two_datasets_in_one_directory_are_rejected_with_both_names(tmp_path):
    write_shard(tmp_path / "digits/train.parquet", TRAIN, [0, 1] * 2)
    write_shard(tmp_path / "letters/train.parquet", TEST, [0, 1] * 2)
    with pytest.raises(InputError, match="configs: digits, letters"):
        load_dataset(tmp_path)
    with pytest.raises(InputError, match=r"both Parquet files.*and directories of images"):
        load_dataset(write_tree(tmp_path, ["cat/1.png", "dog/1.png"]))


def test_npz_keys_and_minus_one_as_a_class(tmp_path):
    train, validation, test = (list(map(make_pixels, names)) for names in (TRAIN, VALIDATION, TEST))
    np.savez(
        tmp_path / "d.npz", X_train=train, Y_train=[-1, 1] * 2, valid_x=validation, valid_y=[-1, 1] * 2, X_test=test
    )
    dataset = load_dataset(tmp_path / "d.npz", held_out=True)
    assert dataset.classes == ("-1", "1") and np.array_equal(dataset.images, validation)
    assert count_items(dataset, "unlabelled", "row") == 4
    np.savez(tmp_path / "p.npz", images=train, vectors=np.eye(4), valid_images=test, valid_vectors=np.eye(4))
    assert np.array_equal(load_dataset(tmp_path / "p.npz", condition=VectorCondition(), held_out=True).images, test)


def test_hugging_face_dataset_with_the_columns_img_and_labels():
    import datasets

    features = datasets.Features(img=datasets.Image(), labels=datasets.ClassLabel(names=["z", "y"]))
    images = [Image.fromarray(make_pixels(name)) for name in TRAIN]
    data = datasets.Dataset.from_dict({"img": images, "labels": [0, 1] * 2}, features)
    assert load_labels(data, NAMES, holdout=0)[0] == dict(zip(TRAIN, "zyzy", strict=True))
