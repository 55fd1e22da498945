"""Groups near-duplicate images, such as recompressed or resized copies, in O(N log N) time.

Two images are near-duplicates if the RMS difference of their 8x8 thumbnails is small relative to their contrast.
Candidate pairs come from locality-sensitive hashing: thumbnails are sorted by the signs of random projections
(Charikar, 2002), and each is compared with its successors. Every sum is an integer below 2**24, which float32
represents exactly, so the groups are the same on every machine.
"""

import numpy as np
from PIL import Image

from cgan_data.images.transforms import to_pillow

_THUMBNAIL_SIDE = 8
THUMBNAIL_LENGTH = _THUMBNAIL_SIDE**2 * 3

_RELATIVE_TOLERANCE, _MIN_RELATIVE_TOLERANCE = 1 / 16, 1 / 256
_ABSOLUTE_TOLERANCE = 0.75  # In grey levels: rounding alone causes differences of up to this RMS.
_HASH_TABLE_COUNT, _HASH_BITS, _WINDOW_SIZE = 12, 64, 4
_CHUNK_SIZE = 4096


def make_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Reduce uint8 [H, W, C] to uint8 [THUMBNAIL_LENGTH]."""
    thumbnail = to_pillow(pixels).resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.HAMMING)
    return np.frombuffer(thumbnail.tobytes(), np.uint8).repeat(3 // pixels.shape[2])


def group_near_duplicates(thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return, for each thumbnail, the smallest index in its connected component of near-duplicates.

    A component with more than half of a class indicates a class with little variation, such as aligned photographs
    of one product. It is regrouped with half the tolerance.
    """
    class_sizes = np.bincount(labels)
    groups, indices = np.arange(len(labels)), np.arange(len(labels))
    tolerance = _RELATIVE_TOLERANCE
    while len(indices) and tolerance >= _MIN_RELATIVE_TOLERANCE:
        groups[indices] = indices[_find_components(thumbnails[indices], tolerance)]
        keys, counts = np.unique(groups * len(class_sizes) + labels, return_counts=True)
        key_groups, key_labels = np.divmod(keys, len(class_sizes))
        is_oversized = (counts > 1) & (2 * counts > class_sizes[key_labels])
        indices, tolerance = np.flatnonzero(np.isin(groups, key_groups[is_oversized])), tolerance / 2
    return groups


def _find_components(thumbnails: np.ndarray, tolerance: float) -> np.ndarray:
    count = len(thumbnails)
    random = np.random.RandomState(0)  # Its stream is the same in every numpy version.
    center = (thumbnails.sum(axis=0, dtype=np.int64) // count).astype(np.float32)
    squared_norms = np.einsum("ij,ij->i", thumbnails, thumbnails, dtype=np.int64)
    squared_contrasts = squared_norms - thumbnails.sum(axis=1, dtype=np.int64) ** 2 // THUMBNAIL_LENGTH
    limits = np.maximum(tolerance**2 * squared_contrasts, _ABSOLUTE_TOLERANCE**2 * THUMBNAIL_LENGTH)
    roots, chunk_starts = np.arange(count), range(0, count, _CHUNK_SIZE)
    for _ in range(_HASH_TABLE_COUNT):
        projection = (2 * random.randint(2, size=(THUMBNAIL_LENGTH, _HASH_BITS)) - 1).astype(np.float32)
        signs = ((thumbnails[start : start + _CHUNK_SIZE] - center) @ projection > 0 for start in chunk_starts)
        codes = np.concatenate([np.packbits(chunk, axis=1).view(">u8")[:, 0] for chunk in signs])
        order, edges = np.argsort(codes, kind="stable"), []
        for start in chunk_starts:
            indices = order[start : start + _CHUNK_SIZE + _WINDOW_SIZE]
            points = thumbnails[indices].astype(np.float32)
            for offset in range(1, _WINDOW_SIZE + 1):
                left, right = indices[:-offset], indices[offset:]
                products = np.einsum("ij,ij->i", points[:-offset], points[offset:]).astype(np.int64)
                squared_distances = squared_norms[left] + squared_norms[right] - 2 * products
                is_near = squared_distances <= np.minimum(limits[left], limits[right])
                edges.append(np.stack([left[is_near], right[is_near]]))
        roots = _merge_components(roots, np.concatenate(edges, axis=1))
    return roots


def _merge_components(roots: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Vectorized union-find: merge the components of `roots` along `edges`, int64 [2, E]."""
    while (edges := roots[edges[:, roots[edges[0]] != roots[edges[1]]]]).size:
        np.minimum.at(roots, edges.max(axis=0), edges.min(axis=0))
        while ((parents := roots[roots]) != roots).any():
            roots = parents
    return roots
