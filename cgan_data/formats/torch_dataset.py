"""A torch or Hugging Face Dataset, or any other indexable object whose items are (image, label)."""

from dataclasses import replace
from io import BytesIO
from typing import Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from cgan_base.errors import InputError
from cgan_data.formats.arrays import read_arrays
from cgan_data.formats.common.raw_dataset import RawDataset
from cgan_data.formats.common.writer import SYNTHETIC
from cgan_data.images.image_file import ImageFile, ImageFiles

_IMAGE_KEYS, _LABEL_KEYS = ("image", "img"), ("label", "labels", "fine_label", "class")


@runtime_checkable
class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def read_indexable(data: Indexable) -> RawDataset:
    """Read each item once. The images are Pillow images of any size, or arrays or tensors of one shape."""
    images: list[Any] = []
    labels, label_key, is_synthetic = [], None, np.zeros(len(data), bool)
    for index in range(len(data)):
        item = data[index]
        if isinstance(item, dict):
            mark = np.asarray(item.get(SYNTHETIC))
            is_synthetic[index] = mark.dtype == bool and mark.all()
            image_key, label_key = (
                next((key for key in keys if key in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)
            )
            item = (item[image_key], item[label_key]) if image_key and label_key else item
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"A dataset's items must be (image, label), but item {index} is {item!r:.60}.")
        images.append(_encode_image(item[0], index) if isinstance(item[0], Image.Image) else np.asarray(item[0]))
        labels.append(np.asarray(item[1]))
    if len(shapes := {getattr(image, "shape", "Pillow images") for image in images}) != 1:
        raise InputError(
            f"A dataset's images must be Pillow images or have one shape, not {sorted(map(str, shapes))[:3]}."
        )
    all_images = ImageFiles(lambda: images) if isinstance(images[0], ImageFile) else np.stack(images)
    label_feature = (
        getattr(data, "features", {}).get(label_key) if isinstance(getattr(data, "features", None), dict) else None
    )
    raw_dataset = read_arrays(
        (all_images, labels), classes=getattr(data, "classes", None) or getattr(label_feature, "names", None)
    )
    return replace(raw_dataset, train=replace(raw_dataset.train, is_synthetic=is_synthetic))


def _encode_image(image: Image.Image, index: int) -> ImageFile:
    """Encode `image` as PNG, so that it gets the same EXIF rotation, alpha compositing and resizing as a file."""
    buffer = BytesIO()
    (image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image).save(
        buffer, "PNG", compress_level=1, exif=image.getexif()
    )
    return ImageFile(f"item {index}", buffer.getvalue())
