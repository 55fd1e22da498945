"""Finds the per-channel operands of elementwise operators, and tabulates those that depend only on the label."""

import numpy as np
import onnx_ir as ir

from cgan_data.conditions import LABEL
from cgan_export.graph.editor import GraphEditor, get_chw_shape, get_constant
from cgan_export.graph.per_channel import PerChannelValues
from cgan_serve.runtime.session import open_session

_BATCH_SIZE = 256


def find_channel_operands(editor: GraphEditor) -> dict[ir.Value, PerChannelValues]:
    """Return the per-channel operands of each Add, Sub, Mul and Div whose output is a feature map.

    The tables are computed by running the graph, so a gain may be implemented as an embedding, as a matrix
    multiplication with a one-hot label, or as a small network.
    """
    dynamic_values = {*editor.graph.inputs} - {editor.label}  # Those that the label does not determine.
    for node in editor.graph:
        # The output of Shape depends on the batch size, but not on z. A subgraph may read any value.
        has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if (
            has_subgraph
            or node.op_type.startswith(("Random", "Bernoulli"))
            or (node.op_type != "Shape" and dynamic_values.intersection(node.inputs))
        ):
            dynamic_values.update(node.outputs)

    operands, candidates = {}, []
    for node in list(editor.graph):
        output_shape = get_chw_shape(node.outputs[0]) if node.op_type in ("Add", "Sub", "Mul", "Div") else None
        if output_shape is None or node.outputs[0] not in dynamic_values:
            continue
        for value in filter(None, node.inputs):
            if (constant := get_constant(value)) is not None:
                batch_size, channel_count, height, width = (1,) * (4 - constant.ndim) + constant.shape
                if batch_size == height == width == 1:
                    operands[value] = PerChannelValues.from_constant(editor, constant.reshape(1, channel_count))
            elif (shape := get_chw_shape(value)) and shape[1:] == (1, 1):
                candidates.append(value)
                # If the output is 1x1, the per-channel operand cannot be distinguished from the feature map.
                if shape[0] == output_shape[0] and output_shape[1:] != (1, 1):
                    operands[value] = PerChannelValues(editor, editor.reshape(value, -1, shape[0]))
    label_dependent = [value for value in dict.fromkeys(candidates) if value not in dynamic_values and editor.label]
    tables = _compute_tables(editor, label_dependent)
    return operands | {value: PerChannelValues.from_constant(editor, table) for value, table in tables.items()}


def _compute_tables(editor: GraphEditor, values: list[ir.Value]) -> dict[ir.Value, np.ndarray]:
    """Return a table [classes, C] for each of `values` that is a function of its own image's label."""
    if not values:
        return {}
    graph = ir.convenience.extract(editor.graph, editor.graph.inputs, values)
    session = open_session(
        ir.to_proto(ir.Model(graph, ir_version=editor.model.ir_version)).SerializeToString(), "the traced graph"
    )
    assert editor.z.shape is not None
    z_dim, class_count = editor.z.shape[1], editor.class_count
    assert isinstance(z_dim, int)

    def evaluate_values(labels: np.ndarray) -> list[np.ndarray]:
        batches = np.split(labels, range(_BATCH_SIZE, len(labels), _BATCH_SIZE))
        feeds = ({"z": np.zeros((len(batch), z_dim), np.float32), LABEL: batch} for batch in batches)
        outputs = [session.run(None, feed) for feed in feeds]
        return [np.concatenate(parts)[:, :, 0, 0] for parts in zip(*outputs, strict=True)]

    # A value that depends on the other labels in the batch differs from its table on a second, random batch.
    random_labels = np.random.default_rng(0).integers(class_count, size=2 * min(class_count, _BATCH_SIZE) + 1)
    tables, random_outputs = evaluate_values(np.arange(class_count)), evaluate_values(random_labels)
    return {
        value: table
        for value, table, random_output in zip(values, tables, random_outputs, strict=True)
        if np.allclose(table[random_labels], random_output, rtol=1e-4, atol=1e-5)
    }
