"""Small datasets, and models with known defects that replay a table of images."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cgan_data.loading.dataset import load_dataset
from cgan_eval import evaluate
from cgan_serve.model_file.container import ModelFile
from cgan_serve.model_file.metadata import TensorSpec

CLASS_NAMES = ("<b>x</b>", "green", "blue")


def run_evaluation(model, data, **options):
    """Evaluate on one thread, because parallel test processes already occupy the cores."""
    return evaluate(model, data, **{"threads": 1, "steps": 20, "features": "none"} | options)


def make_images(labels, seed, side=16):
    """Return images of random blocks that are brighter in the channel whose index is the label."""
    blocks = np.random.default_rng(seed).integers(0, 150, (len(labels), 4, 4, 3)) + 100 * np.eye(3)[labels, None, None]
    return blocks.astype(np.uint8).repeat(side // 4, axis=1).repeat(side // 4, axis=2)


def add_noise(images, sigma, seed):
    return (images + np.random.default_rng(seed).normal(0, sigma, images.shape)).clip(0, 255).astype(np.uint8)


def save_dataset(path, train_counts, test_counts, side=16):
    """Each count is one number for all classes, or a list with one per class."""
    y_train, y_test = np.repeat(np.arange(3), train_counts), np.repeat(np.arange(3), test_counts)
    x_train, x_test = make_images(y_train, 0, side), make_images(y_test, 1, side)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, classes=CLASS_NAMES)
    return path


def build_replay_model(images_by_label, data_path, template_path):
    """Return a model that outputs a random image of `images_by_label[label]` and claims `data_path` as its data."""
    max_count = max(map(len, images_by_label))
    table = np.concatenate([np.resize(images, (max_count, *images.shape[1:])) for images in images_by_label])
    constants = {"table": table, "count": np.array(max_count), "scale": np.array(1e6, np.float32), "zero": np.array(0)}
    nodes = [
        helper.make_node("Gather", ["z", "zero"], ["z0"], axis=1),
        helper.make_node("Mul", ["z0", "scale"], ["scaled"]),
        helper.make_node("Cast", ["scaled"], ["integer"], to=TensorProto.INT64),
        helper.make_node("Mod", ["integer", "count"], ["offset"]),
        helper.make_node("Mul", ["label", "count"], ["start"]),
        helper.make_node("Add", ["start", "offset"], ["index"]),
        helper.make_node("Gather", ["table", "index"], ["image"]),
    ]
    inputs = [
        helper.make_tensor_value_info("z", TensorProto.FLOAT, ["N", 8]),
        helper.make_tensor_value_info("label", TensorProto.INT64, ["N"]),
    ]
    output = helper.make_tensor_value_info("image", TensorProto.UINT8, None)
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "replay", inputs, [output], initializers)
    content = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8).SerializeToString()
    dataset = load_dataset(data_path)
    metadata = replace(
        ModelFile.read(template_path).metadata,
        classes=dataset.classes,
        output=TensorSpec(name="image", dtype="uint8", shape=table.shape[1:]),
        fingerprint=dataset.fingerprint,
        split_rule=dataset.split_rule.to_dict(),
    )
    return ModelFile.from_onnx("replay.onnx", content, metadata)
