"""Quantizes convolutions to int8, with activation ranges that are calibrated on the generator's own noise.

Without VNNI or AMX, a processor adds pairs of products in 16 bits. Weights use only 7 bits, which prevents saturation.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from cgan_base.errors import InputError
from cgan_export.tracing.trace import suppress_output
from cgan_serve.runtime.session import import_onnxruntime

_MIN_CHANNELS = 16  # Layers with fewer channels, such as the last, gain little speed and lose the most accuracy.


def quantize_convs(onnx_model: bytes, calibration_feeds: Iterable[dict[str, np.ndarray]]) -> tuple[bytes, int]:
    """Return the quantized model and the number of quantized convolutions."""
    import_onnxruntime()
    from onnxruntime import quantization

    model = onnx.load_from_string(onnx_model)
    weight_names = {item.name for item in model.graph.initializer if min(item.dims[:2], default=0) >= _MIN_CHANNELS}
    node_names = [node.name for node in model.graph.node if node.op_type == "Conv" and node.input[1] in weight_names]
    if not node_names:
        raise InputError(
            f"This generator has no non-transposed convolution with at least {_MIN_CHANNELS} channels, which "
            "precision int8 requires. Use --precision fp32."
        )
    feeds = iter(calibration_feeds)
    with tempfile.TemporaryDirectory() as temp_directory, suppress_output():
        quantization.quantize_static(
            model,
            path := Path(temp_directory, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quant_format=quantization.QuantFormat.QOperator,
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=node_names,
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        quantized = onnx.load(path)
    del quantized.graph.value_info[:], quantized.metadata_props[:]
    quantized.producer_name, quantized.producer_version = model.producer_name, model.producer_version
    return quantized.SerializeToString(), len(node_names)
