"""The Inception Score (Salimans et al., 2016), from any classifier's logits."""

from torch import Tensor


def compute_inception_score(logits: Tensor) -> float:
    """Return exp(E[KL(p(y | x) || p(y))]) over all `logits` [N, classes], as one split."""
    probabilities = logits.double().softmax(dim=1)
    marginal = probabilities.mean(dim=0)
    return float((probabilities.xlogy(probabilities).sum(dim=1).mean() - marginal.xlogy(marginal).sum()).exp())
