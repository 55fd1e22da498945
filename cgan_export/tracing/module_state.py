"""Makes a module that writes to its own parameters or buffers in `forward` a pure function of its inputs.

Hand-written spectral norm does this: each call takes a power iteration step and assigns the result to `u.data`.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from cgan_base.errors import InputError, get_first_line


def get_state_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


class StatelessModule(nn.Module):
    """Calls `module` with copies of the tensors in `tensor_names`, so that every call starts from the stored state."""

    def __init__(self, module: nn.Module, tensor_names: Iterable[str]) -> None:
        super().__init__()
        self.module, self.tensor_names = module, tuple(tensor_names)

    def forward(self, *inputs: Tensor) -> Tensor:
        state = get_state_tensors(self.module)
        copies = {name: state[name].clone() for name in self.tensor_names}
        with _TraceableDataAccess() if torch.compiler.is_compiling() else nullcontext():
            return functional_call(self.module, copies, inputs)


class _TraceableDataAccess(TorchFunctionMode):
    """Replaces `x.data = y`, which the tracer cannot record, with `x.copy_(y)`, and `x.data` with `x`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch._C.TensorBase.data:
            return args[0].copy_(args[1]) if func.__name__ == "__set__" else args[0]
        return func(*args, **(kwargs or {}))


@torch.inference_mode(False)  # Inference tensors have no version counter.
@torch.no_grad()
def find_mutated_tensors(module: nn.Module, *inputs: Tensor) -> list[str]:
    """Return the names of the parameters and buffers that `module(*inputs)` writes to. `module` is not changed."""
    state = get_state_tensors(module)
    copies = {name: tensor.clone() for name, tensor in state.items()}
    versions = {name: (tensor, tensor._version) for name, tensor in copies.items()}
    try:
        with _TraceableDataAccess():  # Writes through `.data` then increment the version counter too.
            functional_call(module, copies, inputs)  # It stores reassigned buffers in `copies`.
    except RuntimeError as error:
        raise InputError(f"PyTorch cannot trace this generator's use of .data: {get_first_line(error)}") from error
    return [
        name for name, (tensor, version) in versions.items() if copies[name] is not tensor or tensor._version != version
    ]
