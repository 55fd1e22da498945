"""Reading images with their input images, masks or vectors."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from cgan_base.errors import InputError
from cgan_data.conditions import CONDITION_TYPES, ImageCondition, VectorCondition
from cgan_data.loading.dataset import load_dataset
from cgan_data.loading.inputs import read_inputs
from tests.support.pairs import make_box_dataset, save_images

IMAGES, CONDITIONS = make_box_dataset(30)
INPUT, MASK, VECTOR = (CONDITION_TYPES[name]() for name in CONDITIONS)


def make_pair_set(images, conditions):
    return {(image.tobytes(), condition.tobytes()) for image, condition in zip(images, conditions, strict=True)}


def load_pairs(path, condition, **options):
    """Return the pairs of both splits."""
    splits = [load_dataset(path, condition=condition, held_out=held_out, **options) for held_out in (False, True)]
    return set().union(*(make_pair_set(split.images, split.conditions) for split in splits))


def get_expected_pairs(condition_name):
    return make_pair_set(IMAGES, CONDITIONS[condition_name])


@pytest.fixture
def mask_dataset(tmp_path):
    save_images(tmp_path / "scenes" / "image", IMAGES)
    return save_images(tmp_path / "scenes" / "mask", CONDITIONS["mask"]).parent


def test_pairs_match_in_any_case_and_format_also_from_the_cache_and_a_zip(tmp_path):
    save_images(tmp_path / "d" / "Inputs", CONDITIONS["input"], "Pic.{}.BMP")
    save_images(tmp_path / "d" / "target", IMAGES, "pic.{}.png")
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path, "d")
    for path in (tmp_path / "d", tmp_path / "d", archive):
        assert load_pairs(path, INPUT) == get_expected_pairs("input")


@pytest.mark.parametrize("swapped", [False, True])
def test_side_by_side_files_are_split_for_training_and_sampling(tmp_path, swapped):
    side_by_side = np.concatenate([CONDITIONS["input"], IMAGES.repeat(3, axis=3)][:: -1 if swapped else 1], axis=2)
    save_images(tmp_path / "train", side_by_side[:20])
    save_images(tmp_path / "val", side_by_side[20:])
    condition = ImageCondition(swapped=swapped)
    assert load_pairs(tmp_path, condition) == get_expected_pairs("input")
    inputs = read_inputs(tmp_path / "val", load_dataset(tmp_path, condition=condition).condition, 1)
    assert np.array_equal(inputs.array, CONDITIONS["input"][20:]) and "read as a pair" in inputs.note


def test_unpaired_files_are_all_listed(mask_dataset):
    (mask_dataset / "mask" / "004.png").unlink()
    (mask_dataset / "image" / "017.png").unlink()
    with pytest.raises(InputError, match=r"no matching file.*image/004\.png, .*mask/017\.png"):
        load_dataset(mask_dataset, condition=MASK)


@pytest.mark.parametrize("encoding", ["palette", "16-bit", "three equal channels"])
def test_mask_values_are_preserved_in_any_encoding_and_size(mask_dataset, encoding):
    for index, mask in enumerate(CONDITIONS["mask"]):
        image = Image.fromarray(
            {"16-bit": mask.astype(np.uint16), "palette": mask}.get(encoding, np.dstack([mask] * 3))
        )
        if encoding == "palette":
            image.putpalette(np.random.default_rng(0).bytes(768))
        image.save(mask_dataset / "mask" / f"{index:03}.png")
    assert load_pairs(mask_dataset, MASK) == get_expected_pairs("mask")
    for size in (13, 50):
        dataset = load_dataset(mask_dataset, condition=MASK, size=size)
        assert dataset.condition.values == (0, 7, 255) == tuple(np.unique(dataset.conditions))
        assert ((dataset.conditions > 0) == (dataset.images[..., 0] > 65)).mean() > 0.93


def write_conflicting_palettes(path):
    for index, color in ((0, 1), (1, 2)):
        image = Image.fromarray(CONDITIONS["mask"][index])
        image.putpalette(bytes([color] * 768))
        image.save(path.with_stem(f"00{index}"))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: Image.fromarray(CONDITIONS["input"][0]).save(path), r"000\.png \(it is in color"),
        (lambda path: Image.fromarray(CONDITIONS["mask"][0]).save(path, "JPEG"), "JPEG changes a mask's values"),
        (lambda path: Image.fromarray(np.full((16, 20), 300, np.uint16)).save(path), "from 0 to 255"),
        (lambda path: Image.new("L", (20, 20)).save(path), "20x20 and its paired image 20x16"),
        (lambda path: shutil.copy(path, path.with_suffix(".gif")), "have the same name"),
        (write_conflicting_palettes, "give the index 0 different colors"),
    ],
)
def test_ambiguous_or_invalid_mask_is_rejected(mask_dataset, corrupt, message):
    corrupt(mask_dataset / "mask" / "000.png")
    with pytest.raises(InputError, match=message):
        load_dataset(mask_dataset, condition=MASK)


def test_skipping_a_corrupt_file_drops_its_pair(mask_dataset):
    for name in ("mask/003.png", "image/011.png"):
        (mask_dataset / name).write_bytes(b"broken")
    remaining_pairs = load_pairs(mask_dataset, MASK, skip_damaged=True)
    assert len(remaining_pairs) == 28 and remaining_pairs < get_expected_pairs("mask")


@pytest.mark.parametrize("condition_name", CONDITIONS)
def test_arrays_and_npz_give_the_same_pairs_and_fingerprint_includes_conditions(condition_name, tmp_path):
    np.savez(tmp_path / "d.npz", images=IMAGES, **{f"{condition_name}s": CONDITIONS[condition_name]})
    condition = CONDITION_TYPES[condition_name]()
    assert (
        load_pairs(tmp_path / "d.npz", condition)
        == load_pairs((IMAGES, CONDITIONS[condition_name]), condition)
        == get_expected_pairs(condition_name)
    )
    datasets = [
        load_dataset((IMAGES, conditions), condition=condition)
        for conditions in (CONDITIONS[condition_name], CONDITIONS[condition_name][::-1])
    ]
    assert datasets[0].fingerprint != datasets[1].fingerprint
    with pytest.raises(InputError, match="use the preset"):
        load_dataset(tmp_path / "d.npz")


ROWS = [(f"{index:03}.png", *vector) for index, vector in enumerate(CONDITIONS["vector"].tolist())]
TABLES = {
    "plain.csv": "file,top,left,bright\n" + "".join(f"{f},{a},{b},{c}\n" for f, a, b, c in ROWS),
    "spreadsheet.csv": "\ufeffBoxes;;;;;\r\n;File Name;Top;note;Left;Bright\r\n\r\n"
    + "".join(f"{i};{f};{a:.0f},0;text;{b:.0f};{bool(c)}\r\n" for i, (f, a, b, c) in enumerate(ROWS)),
    "lists.csv": "id,path,box\n" + "".join(f'{i},{f},"{list(rest)}"\n' for i, (f, *rest) in enumerate(ROWS)),
    "lines.jsonl": "".join(json.dumps({"file": f, "at": [a, b], "bright": bool(c)}) + "\n" for f, a, b, c in ROWS),
}


@pytest.mark.parametrize("name", TABLES)
def test_numeric_table_columns_are_the_vector(name, tmp_path):
    (table := save_images(tmp_path, IMAGES) / name).write_text(TABLES[name], newline="")
    assert load_pairs(table, VECTOR) == get_expected_pairs("vector")
    assert np.array_equal(
        read_inputs(table, load_dataset(table, condition=VECTOR).condition, 1).array, CONDITIONS["vector"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,a\n000.png,1\n001.png,\n002.png,2\n", "line 3: 'a' must be a number, not ''"),
        ("file,a\n000.png,1\n001.png,nan\n002.png,2\n", "line 3: 'a' must be a number"),
        ('file,a\n000.png,"1,200"\n001.png,3\n', "is the comma in 1,200 decimal"),
        ("file,a,a\n000.png,1,2\n", "two columns named 'a'"),
        ("file,caption\n000.png,a box\n", "needs numeric columns"),
        ("file,a\n000.png,1\n001.png,1\n", "the same vector"),
        ("file,split,a\n000.png,train,1\n000.png,test,2\n", "in two splits"),
    ],
)
def test_ambiguous_vector_table_is_rejected(text, message, tmp_path):
    (save_images(tmp_path, IMAGES[:3]) / "metadata.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path, condition=VECTOR)


def test_input_tables_are_matched_by_column_name(tmp_path):
    condition = VectorCondition(shape=(2,), columns=("Age", "tall"), low=(0, 0), high=(90, 1))
    (table := tmp_path / "t.csv").write_text("TALL,extra,age\nyes,5,30\n")
    assert read_inputs(table, condition, 1).array.tolist() == [[30, 1]]
    table.write_text("age\n30\n")
    with pytest.raises(InputError, match="needs the numeric columns 'tall'"):
        read_inputs(table, condition, 1)


def test_input_files_may_be_resized_but_not_cropped_or_converted(mask_dataset, tmp_path):
    mask_condition, grey_condition = (
        load_dataset(mask_dataset, condition=MASK).condition,
        ImageCondition(shape=(16, 20, 1)),
    )
    large_directory = save_images(tmp_path / "large", CONDITIONS["mask"].repeat(3, axis=1).repeat(3, axis=2))
    inputs = read_inputs(large_directory, mask_condition, 1)
    assert np.array_equal(inputs.array, CONDITIONS["mask"]) and "30 of 30 inputs were resized" in inputs.note
    assert np.array_equal(read_inputs(mask_dataset, mask_condition, 1).array, CONDITIONS["mask"])
    for arrays, condition, message in [
        (CONDITIONS["mask"][:1, :, :16], mask_condition, "16x16, which does not scale to 20x16"),
        (CONDITIONS["mask"][:1] // 2, mask_condition, r"000\.png contains (3|127), but .* values 0, 7, 255"),
        (CONDITIONS["input"][:1], grey_condition, "in color, but this model's inputs are grey"),
    ]:
        with pytest.raises(InputError, match=message):
            read_inputs(save_images(tmp_path / "invalid", arrays), condition, 1)
    with pytest.raises(InputError, match="has no directory input beside target"):
        read_inputs(save_images(tmp_path / "targets_only" / "target", IMAGES).parent, grey_condition, 1)
