"""Moves a 1x1 convolution before nearest or bilinear upsampling.

    conv1x1(upsample(x)) = upsample(conv1x1(x))

Both sides apply one matrix to every pixel, but with 2x upsampling the right side convolves a quarter of the pixels.
"""

import numpy as np

from cgan_export.graph.editor import GraphEditor, annotate_shape, get_attributes, get_chw_shape, get_input
from cgan_export.graph.patterns import match_bilinear_upsampling, match_conv, match_nearest_upsampling


def move_1x1_convs_before_upsampling(editor: GraphEditor) -> dict[str, int]:
    count = 0
    for node in list(editor.graph):
        conv = match_conv(node, kernel_sizes=(1,))
        resize = get_input(node, 0).producer() if conv else None
        factors = resize and (match_nearest_upsampling(resize) or match_bilinear_upsampling(resize))
        if conv is None or resize is None or not factors:
            continue
        low_res = get_input(resize, 0)
        shape = get_chw_shape(low_res)
        assert shape is not None
        result = annotate_shape(editor.add_op("Conv", low_res, *node.inputs[1:]), conv.out_channels, *shape[1:])
        scales = np.array([1, 1, *factors], np.float32)
        editor.replace_value(node.outputs[0], editor.add_op("Resize", result, None, scales, **get_attributes(resize)))
        count += 1
    return {"1x1 convolutions moved before upsampling": count}
