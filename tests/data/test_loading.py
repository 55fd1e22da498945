"""Loading arrays and class directories: labels, image conversion, class names and errors."""

import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from cgan_base.errors import InputError
from cgan_data.classes import resolve_class_names
from cgan_data.images.grid import write_grid
from cgan_data.loading.dataset import load_dataset
from tests.support.trees import get_labeled_images

RNG = np.random.default_rng(0)
GREY = RNG.integers(256, size=(400, 10, 12), dtype=np.uint8)
COLOR = RNG.integers(256, size=(400, 10, 12, 3), dtype=np.uint8)
LABELS = np.arange(400) % 2


def save_image(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def test_every_format_gives_the_same_images_labels_and_split(tmp_path):
    np.savez(
        tmp_path / "keras.npz", x_train=GREY[:30], y_train=LABELS[:30, None], x_test=GREY[30:40], y_test=LABELS[30:40]
    )
    (tmp_path / "idx").mkdir()
    for prefix, split, indices in (("train", "Train", range(30)), ("t10k", "test", range(30, 40))):
        (tmp_path / "idx" / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(GREY[indices])))
        (tmp_path / "idx" / f"{prefix}-labels.idx1-ubyte").write_bytes(encode_idx(LABELS[indices]))
        for index in indices:
            save_image(tmp_path / "directories" / split / str(LABELS[index]) / f"{index}.PNG", GREY[index])
    names = ("keras.npz", "idx", "directories")
    for held_out, indices in ((False, range(30)), (True, range(30, 40))):
        datasets = [load_dataset(tmp_path / name, held_out=held_out) for name in names]
        assert all(
            get_labeled_images(dataset) == {(GREY[index].tobytes(), str(LABELS[index])) for index in indices}
            for dataset in datasets
        )
        assert len({(dataset.fingerprint, dataset.shape) for dataset in datasets}) == 1


def test_class_with_one_image_is_never_held_out():
    assert load_dataset((GREY, np.arange(400))).counts == [1] * 400


@pytest.mark.parametrize(
    ("arrays", "classes", "expected"),
    [
        ({"labels": [10, 2, 10]}, ("2", "10"), ["10", "2", "10"]),
        ({"labels": [1.0, 2.0, 1.0]}, ("1", "2"), ["1", "2", "1"]),
        ({"labels": ["b", "a", "b"]}, ("a", "b"), ["b", "a", "b"]),
        ({"labels": [b"b", b"a", b"b"], "classes": ["b", "a"]}, ("b", "a"), ["b", "a", "b"]),
        ({"labels": [1, 0, 1], "classes": ["z", "y"]}, ("z", "y"), ["y", "z", "y"]),
    ],
)
def test_labels_map_to_class_names(tmp_path, arrays, classes, expected):
    np.savez(tmp_path / "d.npz", images=COLOR[:3].transpose(0, 3, 1, 2), **arrays)
    dataset = load_dataset(tmp_path / "d.npz")
    assert dataset.classes == classes and get_labeled_images(dataset) == {
        (COLOR[index].tobytes(), expected[index]) for index in range(3)
    }


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": (GREY - 100.0) / 70, "labels": LABELS}, "black and white levels are unknown"),
        ({"images": GREY / 70, "labels": LABELS}, "black and white levels are unknown"),
        ({"images": GREY * np.nan, "labels": LABELS}, "nan"),
        ({"images": GREY.reshape(400, -1), "labels": LABELS}, r"not \[400, 120\]"),
        ({"images": GREY, "labels": LABELS[1:]}, "400 images but 399 labels"),
        ({"images": GREY, "labels": LABELS / 2}, "must be integers"),
        ({"images": GREY, "labels": np.eye(2)[LABELS]}, "one integer or name per image"),
        ({"images": GREY, "labels": LABELS + 1, "classes": ["a", "b"]}, "Labels 2 match no class"),
        ({"images": GREY, "labels": LABELS, "classes": ["a", "b", "c"]}, "No training images .* 'c'"),
        ({"images": GREY, "labels": LABELS.astype(object)}, "plain arrays"),
        ({"images": GREY[:, :3], "labels": LABELS}, "needs 8 px"),
        ({"pictures": GREY}, "It has: pictures"),
    ],
)
def test_ambiguous_or_invalid_arrays_are_rejected(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "d.npz")


@pytest.mark.parametrize("name", ["d.npz", "idx/train-images-idx3-ubyte"])
@pytest.mark.parametrize("byte_count", [0, 3, 10, 200])
def test_truncated_file_is_named_in_the_error(tmp_path, name, byte_count):
    np.savez(tmp_path / "d.npz", images=GREY, labels=LABELS)
    (tmp_path / "idx").mkdir()
    (tmp_path / "idx/train-images-idx3-ubyte").write_bytes(encode_idx(GREY))
    (tmp_path / "idx/train-labels-idx1-ubyte").write_bytes(encode_idx(LABELS))
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:byte_count])
    with pytest.raises(InputError, match=name):
        load_dataset(tmp_path / name.split("/")[0])


def test_class_directories_with_mixed_images_and_system_files(tmp_path):
    rotation_exif = Image.Exif()
    rotation_exif[0x0112] = 6
    save_image(tmp_path / "plain/a.png", COLOR[0])
    save_image(tmp_path / "grey/deeper/a.BMP", GREY[0])
    save_image(tmp_path / "train/a.png", np.rot90(COLOR[1]), exif=rotation_exif)
    save_image(tmp_path / "transparent/a.png", Image.new("RGBA", (12, 10), (9, 9, 9, 0)))
    save_image(tmp_path / "large/a.png", Image.new("RGB", (90, 40), (1, 2, 3)))
    for system_file in (
        "__MACOSX/plain/._a.png",
        ".ipynb_checkpoints/a.png",
        "plain/._a.png",
        "plain/Thumbs.db",
        "notes.txt",
    ):
        (tmp_path / system_file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / system_file).write_bytes(b"junk")
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ("grey", "large", "plain", "train", "transparent") and dataset.resized_count == 1
    expected = [GREY[0][..., None], np.array([1, 2, 3]), COLOR[0], COLOR[1], 255]
    assert all(
        (image == expected_pixels).all() for image, expected_pixels in zip(dataset.images, expected, strict=True)
    )


def test_all_unreadable_images_are_listed_at_once(tmp_path):
    save_image(tmp_path / "a/good.png", COLOR[0])
    save_image(tmp_path / "a/float.tif", GREY[0].astype(np.float32))
    save_image(tmp_path / "a/oversized.png", Image.new("1", (13_000, 13_000)))
    (tmp_path / "a/empty.jpg").touch()
    (tmp_path / "a/truncated.png").write_bytes((tmp_path / "a/good.png").read_bytes()[:200])
    with pytest.raises(
        InputError, match=r"empty\.jpg.*float\.tif \(its pixels.*oversized\.png.*megapixels.*truncated\.png"
    ):
        load_dataset(tmp_path)
    dataset = load_dataset(tmp_path, skip_damaged=True)
    assert (dataset.images == COLOR[:1]).all() and "4 unreadable images are skipped" in dataset.summary()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "no class directories"),
        (["train/a.png", "test/a.png"], "no class directories for its training images"),
        (["train/steam/a.png", "bus/a.png"], "may be a split"),
    ],
)
def test_ambiguous_directory_layout_is_rejected(tmp_path, files, message):
    for file in files:
        save_image(tmp_path / file, GREY[0])
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


def test_summary_says_which_splits_the_resized_count_covers(tmp_path):
    lines = load_dataset((GREY[:40], LABELS[:40]), size=24, holdout=0.25).summary().splitlines()
    assert lines[0] == "30 training images, 24x20 grey; 10 held out"
    assert lines[2] == "Resized and center-cropped to fit: 40 of the training and held-out images"
    np.savez(tmp_path / "d.npz", x_train=GREY[:30], y_train=LABELS[:30], x_test=GREY[30:40], y_test=LABELS[30:40])
    assert load_dataset(tmp_path / "d.npz", size=24).summary().endswith("to fit: 30 of the training images")
    assert "Resized" not in load_dataset(tmp_path / "d.npz").summary()


def test_large_images_are_scaled_to_256_px():
    assert load_dataset((np.zeros((1, 300, 600), np.uint8), [0])).shape == (128, 256, 1)


def test_class_names_file_may_have_bom_crlf_and_blank_lines(tmp_path):
    (path := tmp_path / "names.txt").write_bytes("\ufeffCafé \r\n\r\nT-shirt, long\r\n\r\n".encode())
    assert resolve_class_names(path) == ("Café", "T-shirt, long")
    with pytest.raises(InputError, match="400 classes, but 2 names"):
        load_dataset((GREY, np.arange(400)), classes=path)
    path.write_text("Café", encoding="utf-16")
    with pytest.raises(InputError, match="not UTF-8"):
        resolve_class_names(path)


@pytest.mark.parametrize(
    ("labels", "names"), [(["cat", "dog"], ["Dog", "Cat"]), (["1", "10", "2"], ["one", "two", "ten"])]
)
def test_renaming_cannot_swap_classes(labels, names):
    with pytest.raises(InputError, match="wrong classes"):
        load_dataset((GREY[: len(labels)], labels), classes=names)
    assert load_dataset((GREY[:2], [0, 1]), classes=["1", "2"]).classes == ("1", "2")


def test_grid_captions_are_transliterated_to_ascii(tmp_path):
    def render_grid(name):
        write_grid(tmp_path / "grid.png", COLOR[None, :2], [name])
        return (tmp_path / "grid.png").read_bytes()

    assert render_grid("Café\nжизнь") == render_grid("Cafe zhizn'") != render_grid("Cafe")
