"""Copies a generator and prepares the copy for tracing."""

import copy

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm

from cgan_base.errors import InputError, format_list


def make_eval_copy(module: nn.Module) -> nn.Module:
    """Return a copy of `module` in eval mode, in float32 on the CPU. `module` is not modified."""
    # These wrappers would hide the names of the arguments of `forward`.
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel | OptimizedModule):
        module = next(module.children())
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise InputError("PyTorch cannot trace a TorchScript module. Export the module that it was compiled from.")
    untracked_names = [
        name for name, layer in module.named_modules() if isinstance(layer, _BatchNorm) and layer.running_mean is None
    ]
    if untracked_names:
        raise InputError(
            f"Batch norm {format_list(untracked_names)} keeps no running statistics, so an image would depend on "
            "the rest of its batch. Set track_running_stats=True and run some batches in training mode."
        )
    # Weight hooks store non-leaf tensors on their layers, which deepcopy rejects.
    memo = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, memo).to("cpu", torch.float32).eval().requires_grad_(False)


def freeze_module(module: nn.Module) -> nn.Module:
    """Return an eval copy in which spectral norm hooks and all parametrizations are folded into the weights."""
    module = make_eval_copy(module)
    for layer in list(module.modules()):
        for hook in list(layer._forward_pre_hooks.values()):
            if isinstance(hook, SpectralNorm):
                nn.utils.remove_spectral_norm(layer, hook.name)
        if parametrize.is_parametrized(layer):
            # remove_parametrizations would modify the layer's class, which the caller's module shares.
            tensors = {
                name: getattr(layer, name) for name in dict(layer.get_submodule("parametrizations").named_children())
            }
            layer.__class__ = parametrize.type_before_parametrizations(layer)
            del layer.parametrizations
            for name, tensor in tensors.items():
                layer.register_buffer(name, tensor.detach())
    return module
