"""Computes attention in blocks of queries, so that the attention weights stay in the cache.

    softmax(Q K) V  =  the concatenation of softmax(Q_i K) V over the row blocks Q_i of Q

At 64 px the full matrix of attention weights takes 16 MB per image, and three operators would each traverse it.
"""

import numpy as np
import onnx_ir as ir

from cgan_export.graph.editor import GraphEditor, get_attribute, get_input, get_sample_shape

_WEIGHTS_PER_BLOCK = 48 * 1024  # Per image.
_MIN_QUERIES_PER_BLOCK = 96  # Each block packs all keys and values again.


def split_attention(editor: GraphEditor) -> dict[str, int]:
    count = 0
    for node in list(editor.graph):
        if node.op_type == "Softmax" and get_attribute(node, "axis", -1) in (-1, 2):
            count += _split_layer(editor, node)
    return {"attention layers split into blocks of queries": count}


def _split_layer(editor: GraphEditor, softmax: ir.Node) -> bool:
    """Split the attention layer around `softmax` if it matches and is large enough, and return whether it was split."""
    scores, weights = get_input(softmax, 0), softmax.outputs[0]
    score_matmul, consumer = scores.producer(), _get_sole_consumer(weights)
    if score_matmul is None or not _is_batched_matmul(score_matmul) or _get_sole_consumer(scores) is None:
        return False
    # Feature maps are channels-first, so most implementations compute the transpose, V^T W^T.
    is_transposed = (
        consumer is not None
        and consumer.op_type == "Transpose"
        and list(get_attribute(consumer, "perm", [])) == [0, 2, 1]
    )
    if consumer is not None and is_transposed:
        weights, consumer = consumer.outputs[0], _get_sole_consumer(consumer.outputs[0])
    if consumer is None or not _is_batched_matmul(consumer) or consumer.inputs[is_transposed] is not weights:
        return False
    query_count, key_count = get_sample_shape(scores) or (0, 0)
    block_size = max(_WEIGHTS_PER_BLOCK // key_count, _MIN_QUERIES_PER_BLOCK)
    if query_count < 2 * block_size:
        return False

    queries, keys = get_input(score_matmul, 0), get_input(score_matmul, 1)
    values = get_input(consumer, 1 - is_transposed)
    values = editor.add_op("Transpose", values, perm=[0, 2, 1]) if is_transposed else values
    block_sizes = np.diff([*range(0, query_count, block_size), query_count])
    blocks = [
        editor.add_op("MatMul", editor.add_op("Softmax", editor.add_op("MatMul", block, keys), axis=2), values)
        for block in editor.add_node("Split", queries, block_sizes, output_count=len(block_sizes), axis=1)
    ]
    output = editor.add_op("Concat", *blocks, axis=1)
    output = editor.add_op("Transpose", output, perm=[0, 2, 1]) if is_transposed else output
    editor.replace_value(consumer.outputs[0], output)
    return True


def _get_sole_consumer(value: ir.Value) -> ir.Node | None:
    return value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def _is_batched_matmul(node: ir.Node) -> bool:
    values = (get_input(node, 0), get_input(node, 1), node.outputs[0]) if node.op_type == "MatMul" else ()
    return bool(values) and all(len(get_sample_shape(value) or ()) == 2 for value in values)
