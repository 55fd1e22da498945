"""The rewrites that each target applies, in order."""

from collections import Counter
from collections.abc import Callable, Iterable

from cgan_export.graph.editor import GraphEditor
from cgan_export.rewrites.attention_blocks import split_attention
from cgan_export.rewrites.channels_last import convert_to_channels_last
from cgan_export.rewrites.fold_norm import fold_norms
from cgan_export.rewrites.fold_scale import fold_scales
from cgan_export.rewrites.linear_stem import convert_stem_to_gemm
from cgan_export.rewrites.shortcut_first import move_1x1_convs_before_upsampling
from cgan_export.rewrites.static_shapes import make_reshapes_static
from cgan_export.rewrites.sub_pixel import fuse_3x3_as_sub_pixel, fuse_3x3_as_transposed, fuse_5x5_as_sub_pixel
from cgan_export.rewrites.winograd import lower_convs

Rewrite = Callable[[GraphEditor], dict[str, int]]

_COMMON_REWRITES = (make_reshapes_static, convert_stem_to_gemm, fold_norms, move_1x1_convs_before_upsampling)
TARGETS: dict[str, tuple[Rewrite, ...]] = {
    "cpu": (*_COMMON_REWRITES, fuse_5x5_as_sub_pixel, split_attention, lower_convs),
    "cuda": (*_COMMON_REWRITES, fold_scales, fuse_5x5_as_sub_pixel, fuse_3x3_as_transposed, convert_to_channels_last),
    "portable": _COMMON_REWRITES,
}
INT8_REWRITES = (*_COMMON_REWRITES, fuse_5x5_as_sub_pixel, fuse_3x3_as_sub_pixel, split_attention)
"""These replace the cpu target's rewrites, because Winograd's transforms would amplify the quantization error."""


def apply_rewrites(editor: GraphEditor, rewrites: Iterable[Rewrite]) -> dict[str, int]:
    """Apply `rewrites` in order, and return the nonzero counts of their changes."""
    counts: Counter[str] = Counter()
    for rewrite in rewrites:
        counts += rewrite(editor)
        editor.remove_dead_nodes()
    return dict(counts)
