"""Runs a training step as one CUDA graph, which avoids the launch overhead of its many short kernels."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Batch = tuple[Tensor, Tensor]
UpdateFunction = Callable[[Iterator[Batch], Tensor], Tensor]

_EAGER_STEP_COUNT = 3  # Eager steps create what a capture cannot: compiled code, cuDNN plans and Adam's state.
WARM_UP_STEP_COUNT = _EAGER_STEP_COUNT + 1


class CudaGraphStep:
    """Calls `update(batches, lr_factor)` eagerly a few times, then captures it and replays it on new arguments.

    `update` must keep its state in tensors that it modifies in place, and must not read or create data on the host.
    """

    def __init__(
        self, update: UpdateFunction, optimizers: Sequence[torch.optim.Optimizer], device: torch.device
    ) -> None:
        self._update, self._optimizers, self._call_count = update, optimizers, 0
        self._stream, self._graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
        self._lr_factor = torch.zeros((), device=device)
        self._static_batches: Sequence[Batch] = ()

    def __call__(self, batches: Sequence[Batch], lr_factor: float) -> Tensor:
        """Run one step. The returned tensor is valid until the next call."""
        self._static_batches = self._static_batches or [
            (real.clone(), conditions.clone()) for real, conditions in batches
        ]
        for static_batch, batch in zip(self._static_batches, batches, strict=True):
            for static_tensor, tensor in zip(static_batch, batch, strict=True):
                static_tensor.copy_(tensor)
        self._lr_factor.fill_(lr_factor)
        self._call_count += 1
        if self._call_count <= _EAGER_STEP_COUNT:
            return self._run_eagerly()
        if self._call_count == _EAGER_STEP_COUNT + 1:
            self._result = self._capture_graph()
        self._graph.replay()
        return self._result

    def _run_eagerly(self) -> Tensor:
        """Run on the capture stream, because autograd records the stream on which it first saw each parameter."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._update(iter(self._static_batches), self._lr_factor)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _capture_graph(self) -> Tensor:
        """Set `capturable` only during the capture, because a checkpoint would carry that flag to a CPU."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        for group in groups:
            group["capturable"] = True
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            result = self._update(iter(self._static_batches), self._lr_factor)
        for group in groups:
            group["capturable"] = False
        return result
