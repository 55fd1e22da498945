"""Small ONNX graphs built directly, since tracing takes too long for property tests."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper, numpy_helper

from cgan_data.conditions import LabelCondition
from cgan_export import targets
from cgan_export.graph import finalize
from cgan_export.graph.editor import GraphEditor
from cgan_serve.runtime.session import open_session

CLASS_COUNT = 5
NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
BILINEAR = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}


class GraphBuilder:
    """Builds a graph with random weights. It starts from `self.x`, which is z reshaped to a feature map."""

    def __init__(self, channel_count, height, width, seed=0):
        self.nodes, self.constants = [], []
        self.rng, self.z_dim = np.random.default_rng(seed), channel_count * height * width
        self.x = self.add_op("Reshape", "z", np.array([0, channel_count, height, width]))

    def add_op(self, op_type, *inputs, **attributes):
        names = []
        for item in inputs:
            if isinstance(item, np.ndarray):
                array = item.astype(np.float32) if item.dtype.kind == "f" else item
                self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
            names.append(self.constants[-1].name if isinstance(item, np.ndarray) else item)
        self.nodes.append(helper.make_node(op_type, names, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def draw_normal(self, *shape):
        return self.rng.standard_normal(shape)

    def add_conv(self, x, in_channels, out_channels, kernel_size=3, **attributes):
        weight = self.draw_normal(out_channels, in_channels, kernel_size, kernel_size)
        weight /= kernel_size * in_channels**0.5
        defaults = {"pads": [kernel_size // 2] * 4}
        return self.add_op("Conv", x, weight, self.draw_normal(out_channels), **defaults | attributes)

    def add_transposed_conv(self, x, in_channels, out_channels, **attributes):
        weight = self.draw_normal(in_channels, out_channels, 4, 4) / (2 * in_channels**0.5)
        defaults = {"pads": [1] * 4, "strides": [2, 2]}
        return self.add_op("ConvTranspose", x, weight, self.draw_normal(out_channels), **defaults | attributes)

    def add_upsampling(self, x, height_scale=2, width_scale=2, **attributes):
        return self.add_op("Resize", x, "", np.array([1.0, 1, height_scale, width_scale]), **NEAREST | attributes)

    def add_class_embedding(self, channel_count):
        embedding = self.add_op("Gather", self.draw_normal(CLASS_COUNT, channel_count), "label")
        return self.add_op("Unsqueeze", embedding, np.array([2, 3]))

    def add_z_projection(self, channel_count):
        projection = self.add_op("MatMul", "z", self.draw_normal(self.z_dim, channel_count) / self.z_dim**0.5)
        return self.add_op("Unsqueeze", projection, np.array([2, 3]))

    def add_batch_norm(self, x, channel_count):
        gain, bias, mean = self.draw_normal(3, channel_count)
        return self.add_op("BatchNormalization", x, gain, bias, mean, 0.5 + self.rng.random(channel_count))

    def add_conditional_norm(self, x, channel_count):
        scaled = self.add_op("Mul", self.add_batch_norm(x, channel_count), self.add_class_embedding(channel_count))
        return self.add_op("Add", scaled, self.add_class_embedding(channel_count))

    def add_z_conditional_norm(self, x, channel_count):
        scaled = self.add_op("Mul", self.add_batch_norm(x, channel_count), self.add_z_projection(channel_count))
        return self.add_op("Add", scaled, self.add_z_projection(channel_count))

    def assert_output_preserved(self, output, rewrites, batch_size=3, tolerance=1e-4):
        """Assert that `rewrites` preserve `output`. Return their counts and the counts of the remaining operators."""
        inputs = [
            helper.make_tensor_value_info("z", TensorProto.FLOAT, ["N", self.z_dim]),
            helper.make_tensor_value_info("label", TensorProto.INT64, ["N"]),
        ]
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "net", inputs, [result], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
        model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
        for value in (*model.graph.value_info, *model.graph.output):
            # Shape inference renames the batch dimension after Resize, whereas PyTorch's tracer keeps its name.
            if value.type.tensor_type.shape.dim[0].dim_param:
                value.type.tensor_type.shape.dim[0].dim_param = "N"
        feed = {
            "z": self.draw_normal(batch_size, self.z_dim).astype(np.float32),
            "label": self.rng.integers(CLASS_COUNT, size=batch_size),
        }
        expected = open_session(model.SerializeToString(), "before").run(None, feed)[0]

        editor = GraphEditor(ir.from_proto(model), LabelCondition(class_count=CLASS_COUNT))
        counts = targets.apply_rewrites(editor, rewrites)
        content = finalize.serialize_model(editor)
        onnx.checker.check_model(content, full_check=True)
        actual = open_session(content, "after").run(None, feed)[0]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)
        return counts, Counter(node.op_type for node in editor.graph)
