"""A small ONNX classifier, and readers of each format's splits that use third-party libraries only."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import webdataset
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

FORMATS = ["folder", "parquet", "webdataset", "npz"]


def build_classifier(path, sampler, *, classes=None, shape=None, bias=0.0, last_operator="Softmax", batch_bias=0.0):
    """Save a random linear classifier whose logits are standardized within each class of the images of `sampler`.

    Each class is thus predicted for a part of its images. `batch_bias` is added to the logits once per image in the
    batch, to imitate rounding that depends on the batch size.
    """
    class_count, shape = len(sampler.classes), shape or sampler.metadata.shape
    images = np.resize(sampler.sample(list(range(class_count)) * 30, seed=0), (30, class_count, np.prod(shape)))
    weights = np.random.default_rng(0).normal(size=(images.shape[2], class_count))
    class_means = images.mean(axis=0).T
    weights -= class_means @ np.linalg.lstsq(class_means, weights)[0]
    weights /= (images @ weights).std()
    constants = {"weights": weights, "bias": np.zeros(class_count) + bias, "batch_bias": np.array(batch_bias)}
    nodes = [
        helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Flatten", ["floats"], ["vectors"]),
        helper.make_node("Gemm", ["vectors", "weights", "bias"], ["exact_logits"]),
        helper.make_node("Shape", ["image"], ["batch_size"], end=1),
        helper.make_node("Cast", ["batch_size"], ["float_batch_size"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["float_batch_size", "batch_bias"], ["error"]),
        helper.make_node("Add", ["exact_logits", "error"], ["logits"]),
        helper.make_node(last_operator, ["logits"], ["probabilities"]),
    ]
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, ["N", *shape])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["N", class_count])],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in constants.items()],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    helper.set_model_props(proto, {"cgan.classes": json.dumps(sampler.classes if classes is None else classes)})
    onnx.save(proto, path)
    return path


def classify(path, images):
    return onnxruntime.InferenceSession(path).run(None, {"image": images})[0]


def read_split(out, data_format, split):
    """Return the arrays `image`, `label` and any extra fields, in stored order; for `folder`, in index order."""
    if data_format == "npz":
        parts = [np.load(path) for path in sorted(out.glob(f"{split}-*.npz"))]
        names = {"images": "image", "labels": "label", "synthetic": "synthetic", "probabilities": "probabilities"}
        return {name: np.concatenate([part[key] for part in parts]) for key, name in names.items() if key in parts[0]}
    if data_format == "parquet":
        rows = list(load_hugging_face_splits(out, str(out))[split])
    elif data_format == "webdataset":
        samples = webdataset.WebDataset(sorted(map(str, out.glob(f"{split}-*.tar"))), shardshuffle=False).decode("pil")
        rows = [{"image": sample["png"], "label": sample["cls"], **sample["json"]} for sample in samples]
    else:
        rows = [_read_image_file(path) for path in sorted((out / split).glob("*/*.png"), key=lambda path: path.name)]
    return {name: np.stack([np.asarray(row[name]) for row in rows]) for name in rows[0]}


def _read_image_file(path: Path):
    row = {
        "image": np.asarray(Image.open(path)),
        "label": sorted(path.parents[1].iterdir()).index(path.parent),
        "synthetic": ".synthetic" in path.suffixes,
    }
    return row | ({"probabilities": np.load(file)} if (file := path.with_suffix(".npy")).exists() else {})


def load_hugging_face_splits(out, *builder, **options):
    import datasets

    return datasets.load_dataset(*builder, cache_dir=str(out.parent / "cache"), **options)
