"""Directory layouts and label tables, as in public datasets and spreadsheet exports."""

import json
import shutil
from pathlib import Path

import pytest

from cgan_base.errors import InputError
from cgan_cli.commands.info import info
from cgan_data.conditions import ImageCondition, VectorCondition
from cgan_data.images.grid import write_grid
from cgan_data.loading.dataset import load_dataset
from cgan_data.loading.split import SplitRule
from tests.support.trees import count_items, load_labels, make_pixels, write_tree

PETS = ("cat", "dog")
LEGACY = SplitRule.from_dict(None)


def expand_pattern(pattern, classes=PETS):
    """Return {path: class} for two images per class. In `pattern`, {c} is the class and {i} a unique index."""
    return {pattern.format(c=name, i=index): name for index, name in enumerate(classes * 2)}


def format_table(header, labels, row="{path},{label}"):
    rows = (row.format(path=path, stem=Path(path).stem, label=label) for path, label in labels.items())
    return "\n".join([header, *rows]) + "\n"


@pytest.mark.parametrize(
    ("train_pattern", "test_pattern", "other_pattern", "other_role"),
    [
        ("training_set/{c}/{i}.png", "test_set/{c}/{i}.png", "single_prediction/{i}.png", "unlabelled"),
        ("seg_train/seg_train/{c}/{i}.png", "seg_test/seg_test/{c}/{i}.png", "seg_pred/seg_pred/{i}.png", "unlabelled"),
        ("{c}/Train/{i}.png", "{c}/Test/{i}.png", "{c}/{i}.png", "ignored"),
        ("v2/Images/train/{c}/{i}.png", "v2/Images/val/{c}/{i}.png", "v2/Images/test/{i}.png", "unlabelled"),
        ("TrainingData/{c}/{i}.png", "final_test_v2/x/{c}/{i}.png", "valid/{c}/{i}.png", "ignored"),
        ("{c}_train/images/{i}.png", "{c}_test/images/{i}.png", "{i}.png", "ignored"),
        ("{c}/{i}.png", "test/{c}/{i}.png", "unlabeled/{i}.png", "unlabelled"),
        ("pets/{c}/{i}.png", "pets/{c}/holdout/{i}.png", "{i}.png", "unlabelled"),
        ("train/{c}.{i}.jpg", "val/{c}.{i}.jpg", "test1/{i}.jpg", "unlabelled"),
        ("pets/train/big_{c} ({i}).jpg", "pets/dev/big_{c} ({i}).jpg", "pets/test/test_{i}.jpg", "unlabelled"),
        ("{c}/train_{i}.png", "{c}/test_{i}.png", "{i}.png", "unlabelled"),
        ("train/{c}/batch{i}/0.png", "train/val/{c}/{i}.png", "test/unknown/{i}.png", "unlabelled"),
        ("train/{c}/{i}", "test/{c}/1.2.{i}", "train/{c}/{i}.npy", "ignored"),
    ],
)
def test_splits_wrappers_and_classes_are_distinguished(
    tmp_path, train_pattern, test_pattern, other_pattern, other_role
):
    train, test, others = map(expand_pattern, (train_pattern, test_pattern, other_pattern))
    write_tree(tmp_path, [*train, *test, *others])
    prefix = "big_" * ("big_" in train_pattern)
    expected = [{path: prefix + name for path, name in split.items()} for split in (train, test)]
    assert load_labels(tmp_path, [*train, *test]) == expected
    assert count_items(load_dataset(tmp_path), other_role) == 4


@pytest.mark.parametrize(
    "classes", [("bus", "train"), ("cat", "test tube", "train"), ("invalid", "valid"), ("01", "1"), ("dev", "ops")]
)
def test_class_named_like_a_split_is_a_class(tmp_path, classes):
    flat = expand_pattern("{c}/{i}.png", classes)
    assert load_labels(write_tree(tmp_path / "flat", flat), flat, holdout=0) == [flat, {}]
    splits = [expand_pattern(split + "/{c}/{i}.png", (*classes, "test")) for split in ("train", "test")]
    paths = [*splits[0], *splits[1]]
    assert load_labels(write_tree(tmp_path / "split", paths), paths) == splits


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["cat/1.png", "dog/1.png", "test/1.png"], "test may be a split, or a class like cat, dog.*named train"),
        (["a/cat/1.png", "a/dog/1.png", "b/cat/1.png", "b/dog/1.png"], "may be a, b, or else .* cat, dog of a"),
        (["cat/1.png", "dog/1.png", "copy/cat/1.png", "copy/dog/1.png"], "or else the subdirectories cat, dog of copy"),
        (["images/cat/1.png", "images/dog/1.png", "docs/figure.png"], "may be docs, images, or else"),
        (["cat/train/1.png", "cat/test/1.png", "dog/1.png"], "has split directories, but dog has none"),
        (list(expand_pattern("pets/{c}_{i}.png")), "may be one class, or its file names may give the classes cat, dog"),
        (list(expand_pattern("{c}_{i}.png", ("IMG", "DSC"))), "no class directories"),
        (["test/cat/1.png", "test/dog/1.png"], "no labeled training images"),
        (["train/cat/1.png", "train/dog/1.png", "test/Dog/1.png"], "without training images: 'Dog'.*test/Dog/1.png"),
        (["cat/1.png", "dog/1.png", ("fox/1.mp4", "")], "No training images .*fox/1.mp4"),
        (["cat/1.png", "dog/1.png", ("dog/2.HEIC", ""), ("dog/3.dcm", "")], r"2.HEIC \(.*decode HEIC.*3.dcm \(.*DICOM"),
        ([("c/data_batch_1", ""), ("c/batches.meta", "")], "CIFAR pickle.*binary version"),
        ([("train_32x32.mat", "")], "MATLAB file.*scipy.io.loadmat.*numpy.savez"),
        ([*expand_pattern("{c}/{i}.png"), ("labels.csv", "file,label\ncat/0.png,x\n")], "labels 1 images but omits 3"),
        ([("labels.csv", "file,label,is_valid\n1,a,0\n2,a,ture\n")], "'is_valid' contains 'ture', first in data row 2"),
        ([("labels.csv", "file,label,x\n1,a,train\n2,a,test\n3,a,tset\n")], "split column 'x' contains 'tset'"),
        ([("labels.csv", "file,a,b,c\n1,1,0,0\n2,0,1,0\n3,0,0,#REF!\n")], "line 4: the column 'c' must be 0 or 1"),
        ([("pets.h5", "")], "HDF5 file.*h5py"),
        (["jpg/1.jpg", "jpg/2.jpg", ("imagelabels.mat", "")], "imagelabels.mat is a MATLAB file"),
        (["images/1.png", ("train.csv", "id,grade\n1,7\n")], "Rename the right one to label: 'grade'"),
        (
            ["a/1.png", "b/1.png", ("labels.csv", "image_id,label\n1,cat\n")],
            "line 2: '1' may be any of a/1.png, b/1.png",
        ),
        (["test/1.png", "train/2.png", ("train.csv", "image_id,label\n1,cat\n2,dog\n")], r"1 \(No such file"),
        (["1.png", ("train.csv", "file,label\n1.png,a\n"), ("test.csv", "file\n1.png\n")], "in two splits"),
        ([("labels.csv", "file,label\n1.png,1\n2.png,01\n")], "line 3: is '01' the class '1'"),
        ([("labels.csv", "file,label\n1.png,1.000\n2.png,1\n")], "line 3: is '1' the class '1.000'"),
        (
            [("labels.csv", "file,label,partition\n1.png,a,0\n2.png,b,2\n")],
            "split column 'partition' contains '0', '2'",
        ),
        ([("labels.csv", "file,cat,dog\n1.png,1,0\n2.png,1,1\n")], "line 3, has both 'cat' and 'dog'"),
        ([("labels.csv", 'file,label,note\n1.png,a,ok\n2.png,a,"blurry\n3.png,b,ok\n')], "line 3.*quote"),
        ([("labels.csv", 'id,label,note\n1,a,"dark\n2,a,ok\n3,b,5"\n4,b,ok\n')], "line 2.*quote"),
    ],
)
def test_ambiguous_or_unsupported_data_is_rejected_with_its_cause(tmp_path, paths, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_tree(tmp_path, paths))


TRAIN, TEST = expand_pattern("train_images/{i}.png"), expand_pattern("test_images/{i}.png")
FLAT_TRAIN, FLAT_TEST = expand_pattern("images/a{i}.png"), expand_pattern("images/b{i}.png")
CLASS_TRAIN, CLASS_TEST = expand_pattern("images/{c}/a{i}.png"), expand_pattern("images/{c}/b{i}.png")
ONE_HOT = "filename, cat, dog, Unlabeled\n0.png, 1, 0, 0\n1.png, 0, 1, 0\n2.png, 1, 0, 0\n3.png, 0.0, 1.0E+00, 0\n"


def format_split_table(header, train_value, test_value):
    rows = format_table("", FLAT_TEST, "{path},{label}," + test_value)
    return format_table(f"file,label,{header}", FLAT_TRAIN, "{path},{label}," + train_value) + rows


@pytest.mark.parametrize(
    ("train", "test", "tables"),
    [
        (TRAIN, TEST, {"metadata.csv": format_table("file_name,label", TRAIN | TEST)}),
        (TRAIN, TEST, {"labels.csv": format_table("file,label,split", TRAIN | TEST, "{path},{label},train")}),
        (TRAIN, TEST, {"train_images/_classes.csv": ONE_HOT, "test_images/_classes.csv": ONE_HOT}),
        (
            TRAIN,
            TEST,
            {
                "trainLabels.csv": format_table("id_code,diagnosis", TRAIN, "{stem},{label}"),
                "Test.csv": format_table("id_code,diagnosis", TEST, "{stem},{label}"),
                "sample_submission.csv": format_table("id_code,diagnosis", TEST, "{stem},cat"),
            },
        ),
        (TRAIN, expand_pattern("test/{c}/{i}.png"), {"train.csv": format_table("path,label", TRAIN)}),
        (FLAT_TRAIN, FLAT_TEST, {"pets.csv": format_split_table("Usage", "Training", "PublicTest")}),
        (FLAT_TRAIN, FLAT_TEST, {"labels.csv": format_split_table("is_valid", "False", "True")}),
        (FLAT_TRAIN, FLAT_TEST, {"labels.csv": format_split_table("is_training_image", "1", "0")}),
        (FLAT_TRAIN, FLAT_TEST, {"labels.csv": format_split_table("purpose", "TRAIN", "VALID")}),
        (FLAT_TRAIN, FLAT_TEST, {"labels.csv": format_split_table("set,note", 'train,"two\nlines, or so"', "val,")}),
        (
            FLAT_TRAIN,
            FLAT_TEST,
            {
                "labels.csv": format_table("file,label", FLAT_TRAIN | FLAT_TEST),
                "splits/test.csv": format_table("id", FLAT_TEST, "{stem}"),
            },
        ),
        (
            CLASS_TRAIN,
            CLASS_TEST,
            {
                "meta/test.txt": format_table("", CLASS_TEST, "{label}/{stem}"),
                "classes.csv": "id,label\n0,cat\n1,dog\n",
            },
        ),
        (
            expand_pattern("train/{c}/images/{c}_{i}.JPEG"),
            expand_pattern("val/images/val_{i}.JPEG"),
            {
                "val/val_annotations.txt": "".join(f"val_{i}.JPEG\t{PETS[i % 2]}\t0\t9\t4\t6\n" for i in range(4)),
                "train/cat/cat_boxes.txt": "",
            },
        ),
    ],
)
def test_tables_give_labels_and_splits(tmp_path, train, test, tables):
    write_tree(tmp_path, [*train, *test, *tables.items()])
    assert load_labels(tmp_path, [*train, *test]) == [train, test]


def test_table_given_alone_resolves_ids_and_keeps_the_test_directory_held_out(tmp_path):
    absolute = {str(tmp_path / "test" / path): label for path, label in (TRAIN | TEST).items()}
    tables = {
        "train.csv": format_table("id,label", TRAIN, "{stem},{label}"),
        "all.csv": format_table("file,label", absolute),
    }
    root = write_tree(tmp_path / "test", [*TRAIN, *TEST, *tables.items()])
    assert load_labels(root / "train.csv", TRAIN, holdout=0) == [TRAIN, {}]
    assert load_labels(root / "all.csv", TRAIN | TEST) == [TRAIN, TEST]


@pytest.mark.parametrize(
    "pattern", ["{side}s/{split}/{i}.png", "v1/{split}_set/{side}/{i}.png", "{split}_{side}s/city/{i}.png"]
)
def test_pairs_keep_their_splits_at_any_depth(tmp_path, pattern):
    def list_paths(split, side):
        return [pattern.format(split=split, side=side, i=index) for index in range(3)]

    paths = [path for split in ("train", "val") for side in ("input", "target") for path in list_paths(split, side)]
    write_tree(tmp_path, [*paths, *list_paths("test", "input")])
    condition = ImageCondition()
    assert list(map(list, load_labels(tmp_path, paths, condition=condition))) == [
        list_paths("train", "target"),
        list_paths("val", "target"),
    ]
    dataset = load_dataset(tmp_path, condition=condition, held_out=True)
    assert [array.tobytes() for array in dataset.conditions] == [
        make_pixels(path).tobytes() for path in list_paths("val", "input")
    ]
    assert count_items(dataset, "unlabelled") == 3


def test_split_list_applies_to_pairs(tmp_path):
    paths = [f"{side}/{index}.png" for side in ("input", "target") for index in range(3)]
    write_tree(tmp_path, [*paths, ("splits/val.txt", "1\n")])
    train, test = load_labels(tmp_path, paths, condition=ImageCondition())
    assert (list(train), list(test)) == (["target/0.png", "target/2.png"], ["target/1.png"])


@pytest.mark.parametrize(
    ("train", "test", "tables"),
    [
        (TRAIN, TEST, {"metadata.csv": "file,a\n" + "".join(f"{path},{path[-5]}\n" for path in TRAIN | TEST)}),
        (TRAIN, TEST, dict.fromkeys(["train.csv", "test.csv"], "id,a\n0,0\n1,1\n2,2\n3,3\n")),
        (
            FLAT_TRAIN,
            FLAT_TEST,
            {"t.csv": "file,is_valid,a\n" + "".join(f"a{i},0,{i}\nb{i},1,{i}\n" for i in range(4))},
        ),
    ],
)
def test_vector_tables_keep_their_splits(tmp_path, train, test, tables):
    write_tree(tmp_path, [*train, *test, *tables.items()])
    condition = VectorCondition()
    assert list(map(list, load_labels(tmp_path, train | test, condition=condition))) == [list(train), list(test)]
    assert load_dataset(tmp_path, condition=condition).conditions.tolist() == [[0], [1], [2], [3]]


def test_cgan_output_is_ignored_unless_it_contains_other_images(tmp_path, monkeypatch):
    monkeypatch.setenv("CGAN_CACHE", str(tmp_path / "cache"))
    labels, manifest = expand_pattern("{c}/{i}.png"), '{"cgan_manifest": 1}'
    outputs = ["train/cat/000000000.png", ("train/manifest.json", manifest), "run/a.png", ("run/.cgan-run", "")]
    outputs += [("data/train-0.parquet", ""), ("data/.cgan-0123456789abcdef.plan", "")]
    write_tree(tmp_path, [*labels, *outputs])
    for name in ("samples/grid.jpg", "cat/sheet.png"):
        write_grid(tmp_path / name, make_pixels("")[None, None], ["cat"])
    assert load_labels(tmp_path, labels, holdout=0) == [labels, {}]
    with pytest.raises(InputError, match=r"output of `cgan generate`, but also contains .*real\.png"):
        load_dataset(write_tree(tmp_path, ["train/cat/real.png"]))


def test_info_accounts_for_every_file_also_in_an_archive_and_from_the_cache(tmp_path, capsys):
    paths = [*expand_pattern("train/{c}/{i}.png"), "val/cat/1.png", "test/1.png", "test/2.png", ("README.md", "")]
    write_tree(tmp_path / "top/pets", [*paths, ("train/cat/0.heic", ""), ("train/dog/corrupt.png", "")])
    write_tree(tmp_path / "top", ["__MACOSX/._pets"])
    for data in (tmp_path / "top", tmp_path / "top", shutil.make_archive(tmp_path / "pets", "zip", tmp_path / "top")):
        info(str(data), as_json=True, skip_damaged=True)
        report = json.loads(capsys.readouterr().out)
        assert [report[key] for key in ("training_images", "held_out", "unlabelled", "ignored")] == [4, 1, 2, 4]
    info(data, skip_damaged=True)
    assert "2 unlabelled files (no class or condition): test/1.png, test/2.png\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a/cat/1.png", "a/dog/1.png", "b/cat/1.png", "b/dog/1.png", "a/2.jp2"], {"a": 2, "b": 2}),
        (["a/1.png", "b/2.png", ("labels.csv", "image_id,breed\n1,x\n2,y\n")], {"a": 1, "b": 1}),
        (["train/cat/1.png", "train/cat/2.png", "test/images/1.png", "val/cat/1.png"], {"cat": 2}),
        (["train/1.png", "test/1.png", ("labels.csv", "file,label\ntrain/1.png,1\ntest/1.png,01\n")], {"1": 2}),
    ],
)
def test_split_rule_version_1_keeps_its_layout_rules(tmp_path, paths, expected):
    train, test = (
        load_dataset(write_tree(tmp_path, paths), split_rule=LEGACY, held_out=flag) for flag in (False, True)
    )
    assert {name: a + b for name, a, b in zip(train.classes, train.counts, test.counts, strict=True)} == expected
