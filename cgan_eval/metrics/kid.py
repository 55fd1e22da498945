"""KID: the unbiased squared MMD under the kernel (x . y / D + 1)^3 (Binkowski et al., 2018)."""

from itertools import product

from torch import Tensor

_CHUNK_SIZE = 256  # One block of the kernel matrix fits in the CPU cache.


def compute_kid(first: Tensor, second: Tensor) -> float:
    """Return the estimate over all pairs. It has the expectation of the usual random subsets and a lower variance."""
    first, second, feature_count = first.double(), second.double(), first.shape[1]

    def sum_kernel(dot_products: Tensor) -> float:
        return float(dot_products.div_(feature_count).add_(1).pow_(3).sum())

    def sum_all_pairs(x: Tensor, y: Tensor) -> float:
        return sum(
            sum_kernel(rows @ columns.T) for rows, columns in product(x.split(_CHUNK_SIZE), y.split(_CHUNK_SIZE))
        )

    def average_distinct_pairs(x: Tensor) -> float:
        return (sum_all_pairs(x, x) - sum_kernel(x.square().sum(dim=1))) / (len(x) * (len(x) - 1))

    cross_term = 2 * sum_all_pairs(first, second) / (len(first) * len(second))
    return average_distinct_pairs(first) + average_distinct_pairs(second) - cross_term
