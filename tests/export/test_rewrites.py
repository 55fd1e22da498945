"""Each rewrite matches its pattern, preserves the output, and leaves other operators unchanged."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cgan_export.rewrites import attention_blocks, fold_norm, linear_stem, shortcut_first, sub_pixel, winograd
from cgan_export.rewrites.winograd import cost_model
from cgan_export.rewrites.winograd.transforms import ConvKind, compute_transforms
from cgan_export.targets import TARGETS
from tests.support.graphs import BILINEAR, GraphBuilder

side_lengths = st.sampled_from([7, 14, 28]) | st.integers(1, 12)
channel_counts = st.integers(5, 40)
batch_sizes = st.integers(1, 9)
seeds = st.integers(0, 2**32)
schedules, stride_1_schedules = (
    st.builds(
        cost_model.Schedule,
        tile_size=st.sampled_from(kind.tile_sizes),
        chunk_count=st.integers(1, 5),
        is_prepacked=st.booleans(),
    )
    for kind in (ConvKind.UPSAMPLED, ConvKind.SAME)
)

FOLDED = "conditional batch norms folded into a scale and shift per class"
LOWERED = "3x3 convolutions computed with the Winograd algorithm"
CHANNELS_LAST = "convolutions converted to the channels-last layout"
FUSED = "2x upsampling layers fused into the next convolution"


def add_residual_branches(graph, in_channels, out_channels):
    """Add the main branch and the shortcut of an upsampling residual block, and return both outputs."""
    x = graph.add_op("Relu", graph.add_conditional_norm(graph.x, in_channels))
    x = graph.add_conv(graph.add_upsampling(x), in_channels, out_channels)
    x = graph.add_conv(graph.add_op("Relu", graph.add_conditional_norm(x, out_channels)), out_channels, out_channels)
    return x, graph.add_conv(graph.add_upsampling(graph.x), in_channels, out_channels, kernel_size=1)


@given(channel_counts, side_lengths, side_lengths, batch_sizes, seeds)
@settings(max_examples=40)
def test_conditional_norm_folds_to_one_scale_and_one_shift(channel_count, height, width, batch_size, seed):
    graph = GraphBuilder(channel_count, height, width, seed)
    counts, op_counts = graph.assert_output_preserved(
        graph.add_conditional_norm(graph.x, channel_count), [fold_norm.fold_norms], batch_size
    )
    assert counts == {FOLDED: 1}
    assert op_counts == {"Reshape": 1, "Gather": 2, "Mul": 1, "Add": 1}


@given(
    st.lists(st.sampled_from(["Add", "Sub", "Mul", "Div", "norm", "self", "branch"]), max_size=6), batch_sizes, seeds
)
@settings(max_examples=60)
def test_any_chain_of_per_channel_ops_is_folded(steps, batch_size, seed):
    graph = GraphBuilder(6, 3, 5, seed)
    x, branches = graph.add_conditional_norm(graph.x, 6), []
    for step in steps:
        if step == "norm":
            x = graph.add_batch_norm(x, 6)
        elif step == "self":
            x = graph.add_op("Add", x, graph.add_op("Mul", graph.add_class_embedding(6), x))
        elif step == "branch":
            branches.append(graph.add_op("Tanh", x))
        else:
            x = graph.add_op(step, x, graph.add_op("Exp", graph.add_class_embedding(6)))
    _, op_counts = graph.assert_output_preserved(
        graph.add_op("Concat", x, *branches, axis=1), [fold_norm.fold_norms], batch_size
    )
    assert op_counts.keys() <= {"Reshape", "Gather", "Mul", "Add", "Tanh", "Concat"}


@pytest.mark.parametrize("kind", ["from the batch", "by position", "subtracted from"])
def test_operand_that_is_not_a_per_class_table_is_not_folded(kind):
    graph = GraphBuilder(6, 4, 4)
    if kind == "subtracted from":
        output = graph.add_op("Sub", graph.add_class_embedding(6), graph.x)
    elif kind == "by position":
        output = graph.add_op(
            "Mul", graph.x, graph.add_op("Add", graph.add_class_embedding(6), graph.draw_normal(4, 4))
        )
    else:
        extra = graph.add_op("ReduceSum", graph.add_class_embedding(6), np.array([0]))
        output = graph.add_op("Mul", graph.x, graph.add_op("Add", graph.add_class_embedding(6), extra))
    assert graph.assert_output_preserved(output, [fold_norm.fold_norms])[0].get(FOLDED) is None


@given(channel_counts, st.integers(2, 9), side_lengths, batch_sizes, seeds)
@settings(max_examples=20)
def test_z_conditional_norm_folds_to_per_image_scale_and_shift(channel_count, height, width, batch_size, seed):
    graph = GraphBuilder(channel_count, height, width, seed)
    counts, _ = graph.assert_output_preserved(
        graph.add_z_conditional_norm(graph.x, channel_count), [fold_norm.fold_norms], batch_size
    )
    assert counts == {"conditional batch norms folded into a scale and shift per image": 1}


@given(
    channel_counts, channel_counts, side_lengths, side_lengths, st.integers(1, 3), st.integers(2, 3), batch_sizes, seeds
)
@settings(max_examples=40)
def test_shortcut_moves_before_upsampling(
    in_channels, out_channels, height, width, height_scale, width_scale, batch_size, seed
):
    graph = GraphBuilder(in_channels, height, width, seed)
    output = graph.add_conv(
        graph.add_upsampling(graph.x, height_scale, width_scale), in_channels, out_channels, kernel_size=1
    )
    counts, _ = graph.assert_output_preserved(output, [shortcut_first.move_1x1_convs_before_upsampling], batch_size)
    assert counts == {"1x1 convolutions moved before upsampling": 1}


@pytest.mark.parametrize(
    ("resize", "conv"),
    [({"height_scale": 2.1}, {}), ({"height_scale": 1.5}, {}), ({"nearest_mode": "ceil"}, {}), ({"mode": "linear"}, {}),
     ({}, {"kernel_size": 3}), ({}, {"pads": [1] * 4}), ({}, {"strides": [2, 2]})],
)  # fmt: skip
def test_shortcut_is_unchanged_if_it_does_not_commute(resize, conv):
    graph = GraphBuilder(6, 4, 4)
    output = graph.add_conv(graph.add_upsampling(graph.x, **resize), 6, 7, **{"kernel_size": 1} | conv)
    assert graph.assert_output_preserved(output, [shortcut_first.move_1x1_convs_before_upsampling])[0] == {}


@pytest.mark.parametrize(
    ("kind", "tile_size"), [(k, tile_size) for k in (ConvKind.SAME, ConvKind.UPSAMPLED) for tile_size in k.tile_sizes]
)
def test_winograd_matrices_compute_a_correlation(kind, tile_size):
    rng, matrices, upsampled = np.random.default_rng(0), compute_transforms(tile_size, kind), kind is ConvKind.UPSAMPLED
    taps, inputs = rng.normal(size=3), rng.normal(size=matrices.input.shape[1])
    row = inputs.repeat(2)[1:-1] if upsampled else inputs
    result = matrices.output @ (matrices.weight @ taps * (matrices.input @ inputs))
    np.testing.assert_allclose(result, np.correlate(row, taps), atol=1e-9)
    assert len(matrices.input) == tile_size + (1 if upsampled else 2)


@given(
    channel_counts, channel_counts, side_lengths, side_lengths, st.booleans(), stride_1_schedules, batch_sizes, seeds
)
@settings(max_examples=110)
def test_winograd_preserves_3x3_convolution(
    in_channels, out_channels, height, width, upsampled, schedule, batch_size, seed
):
    graph = GraphBuilder(in_channels, height, width, seed)
    upsampled = upsampled and schedule.tile_size in ConvKind.UPSAMPLED.tile_sizes
    output = graph.add_conv(graph.add_upsampling(graph.x) if upsampled else graph.x, in_channels, out_channels)
    with mock.patch.object(cost_model, "choose_schedule", return_value=schedule):
        counts, op_counts = graph.assert_output_preserved(
            output, [winograd.lower_convs], batch_size, 5e-4 if schedule.tile_size > 4 else 5e-5
        )
    assert counts == {LOWERED: 1} | ({FUSED: 1} if upsampled else {})
    assert not op_counts["Conv"] and not op_counts["Resize"]


@given(
    channel_counts,
    channel_counts,
    st.integers(1, 4),
    side_lengths,
    side_lengths,
    st.tuples(schedules, stride_1_schedules),
    st.booleans(),
    batch_sizes,
    seeds,
)
@settings(max_examples=60)
def test_residual_block_and_head_convert_layout_only_at_input_and_output(
    in_channels, out_channels, image_channels, height, width, schedule, swapped, batch_size, seed
):
    graph = GraphBuilder(in_channels, height, width, seed)
    x, shortcut = add_residual_branches(graph, in_channels, out_channels)
    x = graph.add_op("Add", shortcut, x) if swapped else graph.add_op("Add", x, shortcut)
    output = graph.add_conv(graph.add_op("Relu", graph.add_batch_norm(x, out_channels)), out_channels, image_channels)
    with mock.patch.object(cost_model, "choose_schedule", side_effect=schedule):
        counts, op_counts = graph.assert_output_preserved(output, TARGETS["cpu"], batch_size, 1e-3)
    assert (counts[FOLDED], counts[LOWERED], counts[FUSED]) == (2, 2, 1)
    assert op_counts["Transpose"] == 2
    assert not op_counts.keys() & {"Conv", "Resize", "BatchNormalization"}


LAYER_BUILDERS = {
    "conv": lambda graph, x: graph.add_conv(x, 6, 6),
    "pointwise": lambda graph, x: graph.add_conv(x, 6, 6, kernel_size=1),
    "5x5": lambda graph, x: graph.add_conv(x, 6, 6, kernel_size=5),
    "bottleneck": lambda graph, x: graph.add_conv(graph.add_conv(x, 6, 2), 2, 6),
    "norm": lambda graph, x: graph.add_conditional_norm(x, 6),
    "batch norm": lambda graph, x: graph.add_batch_norm(x, 6),
    "shortcut": lambda graph, x: graph.add_op(
        "Add",
        graph.add_conv(graph.add_upsampling(x), 6, 6),
        graph.add_conv(graph.add_upsampling(x), 6, 6, kernel_size=1),
    ),
    "relu": lambda graph, x: graph.add_op("Relu", x),
    "leaky": lambda graph, x: graph.add_op("LeakyRelu", x, alpha=0.3),
    "softmax": lambda graph, x: graph.add_op("Softmax", x, axis=1),
    "scalar": lambda graph, x: graph.add_op("Mul", np.array(-0.7), x),
    "residual": lambda graph, x: graph.add_op("Add", x, graph.add_conv(x, 6, 6)),
    "gate": lambda graph, x: graph.add_op("Mul", x, graph.add_op("Sigmoid", graph.add_conv(x, 6, 6))),
    "pooled": lambda graph, x: graph.add_op("Add", x, graph.add_op("GlobalAveragePool", x)),
    "nearest": lambda graph, x: graph.add_upsampling(x),
    "stretch": lambda graph, x: graph.add_upsampling(x, 1, 3),
    "bilinear": lambda graph, x: graph.add_upsampling(x, **BILINEAR),
    "aligned": lambda graph, x: graph.add_upsampling(x, mode="linear", coordinate_transformation_mode="align_corners"),
    "z-conditional norm": lambda graph, x: graph.add_z_conditional_norm(x, 6),
    "transposed": lambda graph, x: graph.add_transposed_conv(x, 6, 6),
    "strided": lambda graph, x: graph.add_conv(
        graph.add_upsampling(x), 6, 6, kernel_size=4, pads=[1] * 4, strides=[2, 2]
    ),
    "max pool": lambda graph, x: graph.add_op(
        "MaxPool", graph.add_upsampling(x, **BILINEAR), kernel_shape=[2, 2], strides=[2, 2]
    ),
    "sliced": lambda graph, x: graph.add_op(
        "Slice", graph.add_conv(x, 6, 9), np.array([2]), np.array([-1]), np.array([1])
    ),
    "narrow transposed": lambda graph, x: graph.add_conv(graph.add_transposed_conv(x, 6, 3), 3, 6),
    "no bias": lambda graph, x: graph.add_op("Conv", x, graph.draw_normal(6, 6, 3, 3) / 7, pads=[1] * 4),
    "self-concat": lambda graph, x: graph.add_conv(graph.add_op("Concat", x, x, axis=1), 12, 6),
    "skip": lambda graph, x: graph.add_conv(graph.add_op("Concat", graph.add_conv(x, 6, 5), x, axis=1), 11, 6),
}


@pytest.mark.parametrize(
    ("target", "expected_rewrite", "tolerance"), [("cpu", LOWERED, 1e-3), ("cuda", CHANNELS_LAST, 1e-4)]
)
@given(
    st.lists(st.sampled_from(list(LAYER_BUILDERS)), min_size=1, max_size=5),
    st.integers(1, 5),
    st.integers(1, 5),
    batch_sizes,
    seeds,
)
@settings(max_examples=130)
def test_target_preserves_any_mix_of_supported_and_unsupported_operators(
    target, expected_rewrite, tolerance, steps, height, width, batch_size, seed
):
    graph = GraphBuilder(6, height, width, seed)
    x = graph.add_conv(graph.x, 6, 6)
    for step in steps:
        x = LAYER_BUILDERS[step](graph, x)
    assert graph.assert_output_preserved(x, TARGETS[target], batch_size, tolerance)[0][expected_rewrite] >= 1


@given(channel_counts, channel_counts, st.integers(1, 4), side_lengths, side_lengths, st.booleans(), batch_sizes, seeds)
@settings(max_examples=30)
def test_cuda_target_needs_no_operator_for_conv_bias_upsampling_or_constant_scale(
    in_channels, out_channels, image_channels, height, width, shared, batch_size, seed
):
    graph = GraphBuilder(in_channels, height, width, seed)
    x, shortcut = add_residual_branches(graph, in_channels, out_channels)
    total = graph.add_batch_norm(graph.add_op("Add", x, shortcut), out_channels)
    output = graph.add_conv(graph.add_op("Relu", total), out_channels, image_channels)
    counts, op_counts = graph.assert_output_preserved(
        graph.add_op("Concat", output, x, axis=1) if shared else output, TARGETS["cuda"], batch_size
    )
    assert counts[CHANNELS_LAST] == 3 and op_counts["Mul"] == 2 + shared and op_counts["Add"] == 5 + shared
    assert not op_counts.keys() & {"Resize", "Expand", "BatchNormalization"}


def test_sum_of_differently_upsampled_feature_maps_is_preserved():
    graph = GraphBuilder(6, 3, 3)
    tall = graph.add_upsampling(graph.add_conv(graph.add_upsampling(graph.x, 1, 2), 6, 6), 2, 1)
    wide = graph.add_upsampling(graph.add_conv(graph.add_upsampling(graph.x, 2, 1), 6, 6), 1, 2)
    assert graph.assert_output_preserved(graph.add_op("Add", tall, wide), TARGETS["cpu"])[0][LOWERED] == 2


@pytest.mark.parametrize(
    "conv",
    [{"strides": [2, 2]}, {"dilations": [2, 2], "pads": [2] * 4}, {"pads": [0] * 4}, {"pads": [1, 0, 1, 2]},
     {"kernel_size": 5}, {"group": 2}, {"pads": None, "auto_pad": "SAME_UPPER"}],
)  # fmt: skip
def test_winograd_skips_unsupported_convolutions(conv):
    graph = GraphBuilder(6, 8, 8)
    counts, op_counts = graph.assert_output_preserved(
        graph.add_conv(graph.x, 6 // conv.get("group", 1), 8, **conv), [winograd.lower_convs]
    )
    assert counts == {} and op_counts == {"Reshape": 1, "Conv": 1}


@given(
    *[st.integers(1, 256)] * 2,
    st.integers(1, 2048),
    st.integers(5, 2048),
    st.sampled_from(ConvKind),
    st.integers(1, 48),
)
def test_schedule_has_no_empty_chunks_or_duplicate_packed_weights(
    height, width, in_channels, out_channels, kind, batch_size
):
    schedule = cost_model.choose_schedule(height, width, in_channels, out_channels, kind, False, batch_size)
    assert kind is ConvKind.SAME or schedule.tile_size % 2 == 0
    assert 1 <= schedule.chunk_count <= -(-height // schedule.tile_size) * -(-width // schedule.tile_size)
    assert schedule.chunk_count == 1 or not schedule.is_prepacked


def test_tile_size_divides_14_pixels_unless_high_precision_is_required():
    tile_sizes = [
        cost_model.choose_schedule(14, 14, 96, 96, ConvKind.SAME, high_precision, 18).tile_size
        for high_precision in (False, True)
    ]
    assert tile_sizes[0] == 7 and tile_sizes[1] <= 4


@given(
    channel_counts,
    st.integers(1, 12),
    st.integers(1, 9),
    st.integers(1, 9),
    st.integers(1, 2),
    schedules,
    batch_sizes,
    seeds,
)
@settings(max_examples=60)
def test_upsampled_5x5_convolution_runs_at_input_resolution(
    in_channels, out_channels, height, width, layer_count, schedule, batch_size, seed
):
    graph = GraphBuilder(in_channels, height, width, seed)
    x = graph.x
    for _ in range(layer_count):
        x = graph.add_upsampling(graph.add_op("Relu", graph.add_conditional_norm(x, in_channels)))
        x, in_channels = graph.add_conv(x, in_channels, out_channels, kernel_size=5), out_channels
    with mock.patch.object(cost_model, "choose_schedule", return_value=schedule):
        counts, op_counts = graph.assert_output_preserved(x, TARGETS["cpu"], batch_size)
    assert counts["2x upsampling + 5x5 convolution pairs replaced by sub-pixel convolutions"] == layer_count
    assert "Resize" not in op_counts and (out_channels == 1 or not op_counts.keys() & {"Conv", "DepthToSpace"})


@pytest.mark.parametrize(
    ("factors", "attributes"), [((3, 3), {}), ((2, 1), {}), (None, {}), ((2, 2), {"pads": [1] * 4})]
)
def test_other_5x5_convolutions_are_unchanged(factors, attributes):
    graph = GraphBuilder(6, 4, 4)
    output = graph.add_conv(
        graph.add_upsampling(graph.x, *factors) if factors else graph.x, 6, 6, kernel_size=5, **attributes
    )
    assert graph.assert_output_preserved(output, [sub_pixel.fuse_5x5_as_sub_pixel])[0] == {}


@given(channel_counts, channel_counts, side_lengths, side_lengths, st.booleans(), schedules, batch_sizes, seeds)
@settings(max_examples=60)
def test_winograd_preserves_4x4_convolution_with_stride_2(
    in_channels, out_channels, height, width, is_transposed, schedule, batch_size, seed
):
    graph = GraphBuilder(in_channels, height * (2 - is_transposed), width * (2 - is_transposed), seed)
    x = graph.add_op("Relu", graph.add_conditional_norm(graph.x, in_channels))
    x = (
        graph.add_transposed_conv(x, in_channels, out_channels)
        if is_transposed
        else graph.add_conv(x, in_channels, out_channels, 4, pads=[1] * 4, strides=[2, 2])
    )
    with mock.patch.object(cost_model, "choose_schedule", return_value=schedule):
        counts, op_counts = graph.assert_output_preserved(x, TARGETS["cpu"], batch_size, 2e-5)
    assert counts["4x4 convolutions computed with the Winograd algorithm"] == 1
    assert not op_counts.keys() & {"Conv", "ConvTranspose"}


@pytest.mark.parametrize("attributes", [{"pads": [0] * 4}, {"output_padding": [1, 1]}, {"strides": [1, 1]}])
def test_other_transposed_convolutions_are_unchanged(attributes):
    graph = GraphBuilder(6, 4, 4)
    assert (
        graph.assert_output_preserved(graph.add_transposed_conv(graph.x, 6, 6, **attributes), TARGETS["cpu"])[0] == {}
    )


@given(channel_counts, st.integers(2, 9), side_lengths, st.lists(schedules, min_size=3, max_size=3), batch_sizes, seeds)
@settings(max_examples=30)
def test_bilinear_blocks_and_instance_norm_stay_pixel_major(channel_count, height, width, schedule, batch_size, seed):
    graph = GraphBuilder(channel_count, height, width, seed)
    x = graph.add_conv(graph.x, channel_count, 8)
    h = graph.add_conv(graph.add_upsampling(graph.add_op("Relu", graph.add_z_conditional_norm(x, 8)), **BILINEAR), 8, 8)
    h = graph.add_op(
        "Mul", graph.add_op("InstanceNormalization", h, *graph.draw_normal(2, 8), epsilon=0.01), graph.add_conv(h, 8, 8)
    )
    with mock.patch.object(cost_model, "choose_schedule", side_effect=schedule):
        _, op_counts = graph.assert_output_preserved(
            graph.add_op("Add", h, graph.add_conv(graph.add_upsampling(x, **BILINEAR), 8, 8, kernel_size=1)),
            TARGETS["cpu"],
            batch_size,
            2e-3,
        )
    assert op_counts["Transpose"] == 2 and not op_counts.keys() & {"Conv", "Resize", "InstanceNormalization"}


@pytest.mark.parametrize("depends_on_z", [False, True])
def test_deferred_bias_does_not_lose_precision_in_a_deep_network(depends_on_z):
    graph = GraphBuilder(8, 6, 6)
    x = graph.x
    for _ in range(30):
        x = graph.add_op(
            "Mul",
            x,
            graph.add_op(
                "Add", graph.add_z_projection(8) if depends_on_z else graph.add_class_embedding(8), np.array(100.0)
            ),
        )
        x = graph.add_op("Relu", graph.add_op("Add", graph.add_op("Mul", x, np.array(0.02)), np.array(-1.0)))
        x = graph.add_conv(x, 8, 8)
    graph.assert_output_preserved(x, TARGETS["cpu"], tolerance=2e-3)


@given(st.integers(1, 40), st.integers(1, 6), st.integers(1, 6), st.booleans(), batch_sizes, seeds)
@settings(max_examples=20)
def test_transposed_convolution_of_1x1_input_becomes_gemm(
    in_channels, out_channels, kernel_size, padded, batch_size, seed
):
    graph = GraphBuilder(in_channels, 1, 1, seed)
    weight, pads = graph.draw_normal(in_channels, out_channels, kernel_size + 2, kernel_size + 3), [int(padded)] * 4
    _, op_counts = graph.assert_output_preserved(
        graph.add_op("ConvTranspose", graph.x, weight, graph.draw_normal(out_channels), pads=pads),
        [linear_stem.convert_stem_to_gemm],
        batch_size,
    )
    assert op_counts["ConvTranspose"] == padded


@pytest.mark.parametrize(
    ("query_count", "variant", "expected_count"),
    [(1000, "transposed", 1), (777, "direct", 1), (50, "direct", 0), (1000, "over queries", 0)],
)
def test_large_attention_is_computed_in_blocks(query_count, variant, expected_count):
    graph = GraphBuilder(4, query_count, 1)
    x = graph.add_op("Squeeze", graph.x, np.array([3]))
    keys, values = (graph.add_op("MatMul", x, graph.draw_normal(query_count, 300) / 30) for _ in range(2))
    scores = graph.add_op("MatMul", graph.add_op("Transpose", x, perm=[0, 2, 1]), keys)
    weights = graph.add_op("Softmax", scores, axis=1 if variant == "over queries" else -1)
    if variant == "transposed":
        output = graph.add_op("MatMul", values, graph.add_op("Transpose", weights, perm=[0, 2, 1]))
    else:
        output = graph.add_op("MatMul", weights, graph.add_op("Transpose", values, perm=[0, 2, 1]))
    counts, op_counts = graph.assert_output_preserved(output, [attention_blocks.split_attention])
    assert sum(counts.values()) == expected_count == (op_counts["Softmax"] > 1)


@given(
    channel_counts,
    channel_counts,
    side_lengths,
    side_lengths,
    st.sampled_from([sub_pixel.fuse_3x3_as_sub_pixel, sub_pixel.fuse_3x3_as_transposed]),
    batch_sizes,
    seeds,
)
@settings(max_examples=30)
def test_upsampled_3x3_convolution_runs_at_input_resolution(
    in_channels, out_channels, height, width, rewrite, batch_size, seed
):
    graph = GraphBuilder(in_channels, height, width, seed)
    counts, op_counts = graph.assert_output_preserved(
        graph.add_conv(graph.add_upsampling(graph.x), in_channels, out_channels), [rewrite], batch_size
    )
    assert sum(counts.values()) == 1 and "Resize" not in op_counts
