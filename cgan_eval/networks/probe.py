"""The linear probe: logistic regression on the features of a pretrained network."""

import torch
from torch import Tensor, nn

_INVERSE_REGULARIZATION, _MAX_ITERATIONS = 1.0, 200


def predict_with_probe(features: Tensor, labels: Tensor, class_count: int, test_features: Tensor) -> Tensor:
    """Fit the probe to standardized `features` [N, D], and return its labels for `test_features`.

    The objective is that of scikit-learn's `LogisticRegression(C=1)`. It is convex, so there is no seed.
    """
    mean, scale = features.mean(dim=0), features.std(dim=0, correction=0).clamp(min=1e-6)
    features = (features - mean) / scale
    weight = features.new_zeros(class_count, features.shape[1], requires_grad=True)
    bias = features.new_zeros(class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        penalty = weight.square().sum() / (2 * _INVERSE_REGULARIZATION * len(labels))
        loss = nn.functional.cross_entropy(nn.functional.linear(features, weight, bias), labels) + penalty
        loss.backward()
        return loss.detach()

    optimizer.step(compute_loss)
    return nn.functional.linear((test_features - mean) / scale, weight, bias).argmax(dim=1)
