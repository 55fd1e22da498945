"""The training step, which is shared by all networks and losses."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from cgan_data.loading.dataset import Dataset
from cgan_train.config.schema import SPECTRAL_NORMS, Config
from cgan_train.engine.cuda_graph import WARM_UP_STEP_COUNT, CudaGraphStep
from cgan_train.engine.distributed import DistributedContext
from cgan_train.engine.ema import ModelEma
from cgan_train.losses import LOSSES, StepLosses
from cgan_train.networks.architecture import Architecture
from cgan_train.networks.discriminators.discriminator import Discriminator
from cgan_train.networks.generators import GENERATORS
from cgan_train.networks.layers.initialize import WeightedLayer, initialize_weights
from cgan_train.networks.pretrained_resnet import PretrainedResNet
from cgan_train.regularizers.augment import apply_augmentations, flip_randomly
from cgan_train.regularizers.code_matching import CodeEncoder
from cgan_train.regularizers.coverage import (
    MAX_ENCODER_LEARNING_RATE,
    Encoder,
    LatentPredictor,
    Latents,
    compute_feature_distance,
    compute_reconstruction_loss,
)
from cgan_train.regularizers.gradients import compute_gradient_penalty, compute_r1_penalty
from cgan_train.regularizers.lecam import LeCam

Inputs = list[Tensor]
"""A batch of images, followed by its pretrained feature maps if the discriminator reads them."""

_SINGLE_CPU_PROCESS = DistributedContext(torch.device("cpu"))


class Gan:
    """The generator, the discriminator, their optimizers, and the generator's EMA."""

    def __init__(
        self, config: Config, architecture: Architecture, context: DistributedContext = _SINGLE_CPU_PROCESS
    ) -> None:
        self.config, self._loss, self._lecam = config, LOSSES[config.loss], LeCam().to(context.device)
        self.generator = GENERATORS[architecture.body](architecture)
        self.discriminator = Discriminator(config.make_discriminator_spec(architecture), architecture)
        networks = {"generator": self.generator, "discriminator": self.discriminator}
        for network in networks.values():
            initialize_weights(network, config.init)
            network.to(context.device)
            if context.device.type == "cuda":  # Match the feature maps, or cuDNN converts the weights on every call.
                network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        # Copied before spectral norm is added, so that it has plain weights.
        self.ema = ModelEma(self.generator, config.ema)
        for name in SPECTRAL_NORMS[config.spectral_norm]:
            for layer in list(networks[name].modules()):
                # The generator's embeddings are inputs, gains and biases, so they are not normalized.
                if isinstance(layer, WeightedLayer) or (isinstance(layer, nn.Embedding) and name == "discriminator"):
                    spectral_norm(layer)
        self.networks: dict[str, nn.Module] = dict(networks)
        """Keyed as in checkpoints. `coverage` adds "encoder" and the latent predictor, "reader"."""
        if config.coverage:
            encoder, predictor = Encoder(architecture), LatentPredictor(self.discriminator.feature_count, architecture)
            self.networks |= {"encoder": encoder.to(context.device), "reader": predictor.to(context.device)}
            self._encode, self._compute_latent_loss = context.wrap_ddp(encoder), context.wrap_ddp(predictor)
        self._code_encoder: CodeEncoder | None = None
        if self.discriminator.branches:
            pretrained_network = PretrainedResNet(config.features).to(context.device)
            self._code_encoder = CodeEncoder(architecture, pretrained_network).to(context.device)
            self.networks["code_encoder"] = self._code_encoder
        self._g_optimizer = self._build_optimizer(self._get_parameters("generator"), self._get_parameters("encoder"))
        self._d_optimizer = self._build_optimizer(self._get_parameters("discriminator", "reader"))
        self._generate: Callable[..., Any]
        self._discriminate: Callable[..., Any]
        # Each update calls its own network once through these DDP wrappers. Other calls bypass them, because DDP would
        # wait for their gradients.
        self._generate, self._discriminate = map(context.wrap_ddp, networks.values())
        self._frozen_discriminator: Callable[..., Any] = self.discriminator
        on_gpu = context.device.type == "cuda"
        compile_mode = (
            _choose_gpu_compile_mode(context.device) if config.compile == "auto" and on_gpu else config.compile
        )
        # Compiled code has no second derivative, so the gradient penalties call the uncompiled discriminator.
        if compile_mode in ("default", "reduce-overhead"):
            compile_network = partial(torch.compile, dynamic=False)
            self._generate, self._discriminate, self._frozen_discriminator = map(
                compile_network, (self._generate, self._discriminate, self._frozen_discriminator)
            )
        uses_cuda_graph = compile_mode in ("graph", "reduce-overhead") and on_gpu and context.world_size == 1
        self._graph_step = (
            CudaGraphStep(self._update, (self._g_optimizer, self._d_optimizer), context.device)
            if uses_cuda_graph
            else None
        )
        self.warm_up_step_count = WARM_UP_STEP_COUNT if on_gpu or compile_mode in ("default", "reduce-overhead") else 0
        """The first steps of a process compile, tune cuDNN and capture, so the budget does not count their time."""
        uses_bf16 = _should_use_bf16(config.precision, context.device)
        self._autocast = partial(torch.autocast, context.device.type, torch.bfloat16, enabled=uses_bf16)

    def fit_to_dataset(self, dataset: Dataset, context: DistributedContext = _SINGLE_CPU_PROCESS) -> None:
        """Compute the buffers that depend on the data but are not trained. Call this before the first step."""
        if encoder := self._code_encoder:
            buffers = encoder.fit(dataset, self.config.flip)
            encoder_state = {name: buffer.cpu() for name, buffer in encoder.state_dict().items()}
            # Principal components are unique only up to their signs, so all processes use the main process's.
            buffers, encoder_state = context.all_gather_object((buffers, encoder_state))[0]
            encoder.load_state_dict(encoder_state)
            self.generator.load_state_dict(buffers, strict=False)
            self.ema.copy_buffers()

    def _get_stateful_components(self) -> dict[str, nn.Module | torch.optim.Optimizer]:
        return {
            **self.networks,
            "average": self.ema.network,
            "g_optimiser": self._g_optimizer,
            "d_optimiser": self._d_optimizer,
            "lecam": self._lecam,
        }

    def get_state(self) -> dict[str, Any]:
        return {name: dict(component.state_dict()) for name, component in self._get_stateful_components().items()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, component in self._get_stateful_components().items():
            component.load_state_dict(state[name])

    def _get_parameters(self, *names: str) -> list[nn.Parameter]:
        return [parameter for name in names if name in self.networks for parameter in self.networks[name].parameters()]

    def _build_optimizer(self, *groups: list[nn.Parameter]) -> torch.optim.Adam:
        betas = self.config.beta1, self.config.beta2
        return torch.optim.Adam([{"params": group} for group in groups if group], betas=betas, fused=True)

    def step(self, batches: Iterator[tuple[Tensor, Tensor]], progress: float) -> StepLosses:
        """Update the discriminator `d_steps` times and the generator once."""
        config = self.config
        lr_factor = min(1.0, (1 - progress) / config.decay) if config.decay else 1.0
        if self._graph_step:
            return StepLosses(*self._graph_step(list(islice(batches, config.d_steps)), lr_factor).tolist())
        return StepLosses(*self._update(batches, lr_factor).tolist())

    def _update(self, batches: Iterator[tuple[Tensor, Tensor]], lr_factor: float | Tensor) -> Tensor:
        """Run one step with the learning rates multiplied by `lr_factor`, and return `StepLosses` as a tensor.

        Fakes use the real batch's conditions, so that the discriminator cannot separate the two by condition alone.
        With `reuse_fakes`, the last fake batch is used for both updates, which saves a generator pass.
        """
        config, head = self.config, self.discriminator.head
        for remaining in reversed(range(config.d_steps)):
            images, conditions = next(batches)
            real = self._add_feature_maps(flip_randomly(images) if config.flip else images)
            with torch.set_grad_enabled(config.reuse_fakes and remaining == 0):
                fake, latents, codes = self._generate_fakes(real, conditions)
            inputs = self._augment([torch.cat([x, y.detach()]) for x, y in zip(real, fake, strict=True)])
            scores, features = self._run_discriminator(self._discriminate, inputs, torch.cat([conditions, conditions]))
            real_features, fake_features = features.chunk(2)
            d_loss = self._loss.compute_discriminator_loss(*scores.chunk(2))
            d_class_loss = head.compute_discriminator_loss(real_features, fake_features, conditions)
            total_loss = (
                d_loss + config.class_weight * d_class_loss + self._compute_penalties(inputs[0], scores, conditions)
            )
            if latents:
                latent_loss = self._compute_latent_loss(fake_features, conditions, latents.z)
                total_loss = total_loss + config.coverage * latent_loss
            _step_optimizer(self._d_optimizer, total_loss, lr_factor * config.d_lr)
        if not config.reuse_fakes:
            fake, latents, codes = self._generate_fakes(real, conditions)
        frozen_parameters = self._get_parameters("discriminator", "reader")
        _set_requires_grad(frozen_parameters, False)
        scores, features = self._run_discriminator(self._frozen_discriminator, self._augment(fake), conditions)
        g_loss = self._loss.compute_generator_loss(scores)
        g_class_loss = head.compute_generator_loss(features, conditions)
        auxiliary_loss = self._compute_matching_loss(real[0], fake[0], features, conditions)
        if self._code_encoder and codes is not None:
            auxiliary_loss = auxiliary_loss + self._code_encoder.compute_loss(real, fake, codes)
        if latents:
            coverage_loss = compute_reconstruction_loss(latents, real[0], fake[0])
            coverage_loss = coverage_loss + self.networks["reader"](features, conditions, latents.z)
            # Independently augmented images have different features even if the reconstruction is exact.
            coverage_loss = coverage_loss + (
                compute_feature_distance(real_features, features) if config.augment == "none" else 0
            )
            auxiliary_loss = auxiliary_loss + config.coverage * coverage_loss
        total_loss = g_loss + config.class_weight * g_class_loss + auxiliary_loss
        encoder_lr = min(config.g_lr, MAX_ENCODER_LEARNING_RATE)
        _step_optimizer(self._g_optimizer, total_loss, lr_factor * config.g_lr, lr_factor * encoder_lr)
        _set_requires_grad(frozen_parameters, True)
        return torch.stack([d_loss, g_loss, d_class_loss, g_class_loss + auxiliary_loss]).detach()

    def _compute_matching_loss(self, real: Tensor, fake: Tensor, features: Tensor, conditions: Tensor) -> Tensor:
        """Return the weighted pixel and feature distances between each fake and the real image of its condition."""
        config, total_loss = self.config, fake.new_zeros(())
        if config.l1:
            total_loss = total_loss + config.l1 * functional.l1_loss(fake, real)
        if config.feature_matching:
            real_features = self._run_discriminator(self.discriminator, [real], conditions)[1]
            total_loss = total_loss + config.feature_matching * functional.l1_loss(features, real_features)
        return total_loss

    def _generate_fakes(self, real: Inputs, conditions: Tensor) -> tuple[Inputs, Latents | None, Tensor | None]:
        """Also return the encoded z if `coverage` is set, and the codes if the generator takes codes."""
        noise, codes = torch.randn(len(conditions), self.config.z_dim, device=conditions.device), None
        latents = self._encode(real[0], conditions, noise) if self.config.coverage else None
        arguments = [latents.z if latents else noise, conditions]
        if self._code_encoder:
            codes = self._code_encoder.mix_codes(real, self.generator.get_submodule("condition")(noise, conditions)[0])
            arguments.append(codes)
        with self._autocast():
            images = self._generate(*arguments).float()
        return self._add_feature_maps(images), latents, codes

    def _add_feature_maps(self, images: Tensor) -> Inputs:
        with self._autocast():
            return [images, *(self._code_encoder.extract_features(images) if self._code_encoder else ())]

    def _augment(self, inputs: Inputs) -> Inputs:
        """Without augmentation, one pass of the pretrained network serves both updates."""
        policy = self.config.augment
        return inputs if policy == "none" else self._add_feature_maps(apply_augmentations(inputs[0], policy))

    def _run_discriminator(
        self, discriminator: Callable[..., Any], inputs: Inputs, conditions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return float32 scores and features. The networks may run in bf16, but the losses never do."""
        with self._autocast():
            scores, features = discriminator(inputs[0], conditions, *inputs[1:])
        return scores.float(), features.float()

    def _compute_penalties(self, images: Tensor, scores: Tensor, conditions: Tensor) -> Tensor:
        """The first half of `images` and `scores` is real, and the second half is fake."""
        config, (real, fake), total_loss = self.config, images.chunk(2), scores.new_zeros(())

        def compute_score(x: Tensor) -> Tensor:
            return self._run_discriminator(self.discriminator, [x], conditions)[0].reshape(len(x), -1).mean(dim=1)

        if self._loss.GRADIENT_PENALTY_WEIGHT:
            penalty = compute_gradient_penalty(compute_score, real, fake)
            total_loss = total_loss + self._loss.GRADIENT_PENALTY_WEIGHT * penalty
        if config.r1:
            total_loss = total_loss + config.r1 * compute_r1_penalty(compute_score, real)
        if config.lecam:
            total_loss = total_loss + config.lecam * self._lecam(*scores.chunk(2))
        return total_loss


def _choose_gpu_compile_mode(device: torch.device) -> str:
    """torch.compile needs Triton, which needs compute capability 8.0, a C compiler and Python's headers."""
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("gcc", "clang")))
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    can_compile = has_compiler and has_headers and find_spec("triton") and _is_ampere_or_later(device)
    return "reduce-overhead" if can_compile else "graph"


def _is_ampere_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _should_use_bf16(precision: str, device: torch.device) -> bool:
    """A CPU or GPU without bf16 instructions would emulate them, which is slower than fp32."""
    if precision == "fastest" and device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return precision == "bf16" or (precision != "fp32" and device.type == "cuda" and _is_ampere_or_later(device))


def _set_requires_grad(parameters: list[nn.Parameter], requires_grad: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(requires_grad)


def _step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor, *learning_rates: float | Tensor) -> None:
    for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=False):
        group["lr"] = learning_rate
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
