"""Exports the CNN as the ONNX classifier that `cgan generate --classifier` reads."""

import json
import logging
import warnings
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from cgan_eval.networks.cnn import Cnn

_OPSET, _IR_VERSION, _OUTPUT_NAME = 18, 10, "probabilities"


class _Probabilities(nn.Module):
    def __init__(self, network: Cnn) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return self.network(image)[1].softmax(dim=1)


def export_classifier(network: Cnn, class_names: Sequence[str]) -> bytes:
    """Return a model from `image`, uint8 [N, H, W, C], to `probabilities`, float32 [N, len(class_names)]."""
    exporter_logger = logging.getLogger("torch.onnx")
    level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)  # Suppresses the warnings about torchvision's operators.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Probabilities(deepcopy(network)).cpu().eval(),
                (torch.zeros(2, *network.shape, dtype=torch.uint8),),
                input_names=["image"],
                output_names=[_OUTPUT_NAME],
                dynamic_shapes=[{0: "N"}],
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        exporter_logger.setLevel(level)
    assert program is not None
    model = ClearMetadataAndDocStringPass()(program.model).model  # The nodes' metadata contains local paths.
    model.ir_version = _IR_VERSION
    model.metadata_props["cgan.classes"] = json.dumps(list(class_names))
    return ir.to_proto(model).SerializeToString()


def is_saved_classifier(path: Path) -> bool:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        return False
    has_classes = any(entry.key == "cgan.classes" for entry in model.metadata_props)
    return has_classes and [output.name for output in model.graph.output] == [_OUTPUT_NAME]
