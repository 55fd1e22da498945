"""The exponential moving average (EMA) of the generator, which previews and checkpoints use."""

import copy
from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

# Statistics are means over pixels, so large images need fewer batches.
_CALIBRATION_PIXEL_COUNT, _MIN_BATCHES, _MAX_BATCHES = 2**21, 3, 32


class ModelEma:
    """An EMA of a generator's weights, whose half-life is `half_life_fraction` of the completed steps."""

    def __init__(self, generator: nn.Module, half_life_fraction: float) -> None:
        self._source, self._half_life_fraction = generator, half_life_fraction
        self.network = copy.deepcopy(generator).requires_grad_(False)

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Average the effective weights, after any spectral normalization."""
        decay = 0.5 ** (1 / (self._half_life_fraction * step)) if self._half_life_fraction else 0.0
        averages = dict(self.network.named_parameters())
        get_ema_multi_avg_fn(decay)(
            list(averages.values()), [attrgetter(name)(self._source) for name in averages], None
        )

    def copy_buffers(self) -> None:
        self.network.load_state_dict(dict(self._source.named_buffers()), strict=False)

    @torch.no_grad()
    def copy_with_calibrated_batch_norm(self, conditions: Tensor, z_dim: int, batch_size: int) -> nn.Module:
        """Return a CPU copy in eval mode, with batch-norm statistics recomputed for the averaged weights.

        The trained network's statistics do not match these weights. Batches are drawn from the training `conditions`,
        because the statistics depend on the class distribution. The global random state is not used.
        """
        generator = copy.deepcopy(self.network).cpu().train()
        for layer in generator.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_running_stats()
                layer.momentum = None
        rng = torch.Generator().manual_seed(0)
        pixel_count = 0
        for batch_count in range(1, _MAX_BATCHES + 1):
            batch = conditions[torch.randint(len(conditions), (batch_size,), generator=rng)]
            pixel_count += generator(torch.randn(batch_size, z_dim, generator=rng), batch)[:, 0].numel()
            if pixel_count >= _CALIBRATION_PIXEL_COUNT and batch_count >= _MIN_BATCHES:
                break
        return generator.eval()
