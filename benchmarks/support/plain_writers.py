"""The baseline for `generate`: one onnxruntime loop that writes each dataset format with Pillow."""

import io
import tarfile

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet


def generate_batches(session, image_count, batch_size, class_count):
    z_dim, rng = session.get_inputs()[0].shape[1], np.random.default_rng(0)
    for start in range(0, image_count, batch_size):
        labels = np.arange(start, min(start + batch_size, image_count)) % class_count
        z = rng.standard_normal((len(labels), z_dim), np.float32)
        (images,) = session.run(None, {"z": z, "label": labels})
        yield start, np.clip(images * 127.5 + 128, 0, 255).astype(np.uint8).transpose(0, 2, 3, 1), labels


def write_png(pixels, file):
    Image.fromarray(pixels.squeeze()).save(file, "PNG", compress_level=1)
    return file


def write_class_directories(output_directory, batches, class_count):
    for label in range(class_count):
        (output_directory / str(label)).mkdir()
    for start, images, labels in batches:
        for index, (image, label) in enumerate(zip(images, labels, strict=True), start):
            write_png(image, f"{output_directory}/{label}/{index}.png")


def write_parquet(output_directory, batches, class_count):
    schema = pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()})
    with parquet.ParquetWriter(output_directory / "data.parquet", schema) as writer:
        for start, images, labels in batches:
            rows = [
                {"bytes": write_png(image, io.BytesIO()).getvalue(), "path": f"{index}.png"}
                for index, image in enumerate(images, start)
            ]
            writer.write_table(pa.table({"image": rows, "label": labels}, schema))


def write_webdataset(output_directory, batches, class_count):
    with tarfile.open(output_directory / "data.tar", "w") as archive:
        for start, images, labels in batches:
            for index, (image, label) in enumerate(zip(images, labels, strict=True), start):
                for suffix, content in (("png", write_png(image, io.BytesIO()).getvalue()), ("cls", b"%d" % label)):
                    member = tarfile.TarInfo(f"{index}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


def write_npz(output_directory, batches, class_count):
    _, images, labels = zip(*batches, strict=True)
    np.savez(output_directory / "data.npz", images=np.concatenate(images), labels=np.concatenate(labels))


WRITERS = {
    "folder": write_class_directories,
    "parquet": write_parquet,
    "webdataset": write_webdataset,
    "npz": write_npz,
}
