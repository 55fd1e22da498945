"""Compare a training step of the `sngan` preset with the same networks and update in plain eager PyTorch.

Both start from the same weights, noise and images, and their gradients are compared first. The plain implementation is
timed in both memory formats, and the speedup is relative to the faster one.
"""

import itertools
import statistics
import time
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from benchmarks.support.commands import make_parser
from benchmarks.support.generators import CLASS_COUNT, Z_DIM, Generator
from benchmarks.support.markdown import print_header, print_row
from cgan_train.config.loader import read_preset, resolve_config
from cgan_train.engine.malloc import disable_malloc_trim
from cgan_train.engine.step import Gan

SHAPE = (32, 32, 3)


class Block(nn.Module):
    def __init__(self, in_channels, out_channels, downsample):
        super().__init__()
        self.is_first, self.pool = in_channels == 3, nn.AvgPool2d(2) if downsample else nn.Identity()
        self.conv1, self.conv2 = (
            spectral_norm(nn.Conv2d(size, out_channels, 3, padding=1)) for size in (in_channels, out_channels)
        )
        self.shortcut = spectral_norm(nn.Conv2d(in_channels, out_channels, 1)) if downsample else nn.Identity()

    def forward(self, x):
        h = self.pool(self.conv2(self.conv1(x if self.is_first else x.relu()).relu()))
        return h + (self.shortcut(self.pool(x)) if self.is_first else self.pool(self.shortcut(x)))


class Discriminator(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(width if index else 3, width, index < 2) for index in range(4)))
        self.psi, self.embedding = spectral_norm(nn.Linear(width, 1)), spectral_norm(nn.Embedding(CLASS_COUNT, width))

    def forward(self, x, label):
        features = self.blocks(x).relu().sum(dim=(2, 3))
        return self.psi(features)[:, 0] + (self.embedding(label) * features).sum(dim=1)


class PlainTrainer:
    def __init__(self, gan, memory_format):
        self.config, self.memory_format = gan.config, memory_format
        self.generator, self.discriminator = Generator((gan.config.width,) * 4), Discriminator(gan.config.d_width)
        self.optimizers = []
        for network, source in ((self.generator, gan.generator), (self.discriminator, gan.discriminator)):
            network.load_state_dict(dict(zip(network.state_dict(), source.state_dict().values(), strict=True)))
            network.to(memory_format=memory_format)
            self.optimizers.append(torch.optim.Adam(network.parameters(), gan.config.g_lr, (0.0, 0.9)))

    def step(self, batches, progress):
        """Run one step. As in cgan, the generator's update reuses the discriminator's last batch of fake images."""
        for remaining in reversed(range(self.config.d_steps)):
            real, label = next(batches)
            with torch.set_grad_enabled(remaining == 0):
                fake = self.generator(torch.randn(len(label), Z_DIM), label)
            images = torch.cat([real, fake.detach()]).contiguous(memory_format=self.memory_format)
            real_logits, fake_logits = self.discriminator(images, label.repeat(2)).chunk(2)
            self.step_optimizer(1, functional.relu(1 - real_logits).mean() + functional.relu(1 + fake_logits).mean())
        self.discriminator.requires_grad_(False)
        self.step_optimizer(0, -self.discriminator(fake, label).mean())
        self.discriminator.requires_grad_(True)

    def step_optimizer(self, index, loss):
        self.optimizers[index].zero_grad()
        loss.backward()
        self.optimizers[index].step()


def build_gan(width, **overrides):
    torch.manual_seed(0)
    config = resolve_config(read_preset("sngan", {"width": width, "d_width": width // 2} | overrides), SHAPE)
    return Gan(config, config.build_architecture(SHAPE, CLASS_COUNT))


def measure_gradient_error(width, batches):
    """Return the larger of the two networks' relative gradient errors, with a learning rate of 0."""
    gan = build_gan(width, d_steps=1, g_lr=0, d_lr=0)
    gradients = []
    for trainer in (PlainTrainer(gan, torch.contiguous_format), gan):
        torch.manual_seed(1)
        trainer.step(batches, 0)
        networks = trainer.generator, trainer.discriminator
        gradients.append([torch.cat([p.grad.flatten() for p in network.parameters()]) for network in networks])
    return max(float((a - b).norm() / a.norm()) for a, b in zip(*gradients, strict=True))


def benchmark_width(width, round_count):
    batches = itertools.repeat((torch.rand(64, *SHAPE).permute(0, 3, 1, 2) * 2 - 1, torch.arange(64) % CLASS_COUNT))
    gradient_error, gan = measure_gradient_error(width, batches), build_gan(width)
    trainers = [PlainTrainer(gan, torch.contiguous_format), PlainTrainer(gan, torch.channels_last), gan]

    def measure_step_rate(trainer):
        with disable_malloc_trim() if trainer is gan else nullcontext():  # As `cgan train` does.
            trainer.step(batches, 0)
            start_time = time.perf_counter()
            trainer.step(batches, 0)
            return 1 / (time.perf_counter() - start_time)

    *plain_rates, cgan_rate = map(
        statistics.median, zip(*[list(map(measure_step_rate, trainers)) for _ in range(round_count)], strict=True)
    )
    print_row(
        width,
        *(f"{value:.3f}" for value in (*plain_rates, cgan_rate)),
        f"{cgan_rate / max(plain_rates):.2f}x",
        f"{gradient_error:.0e}",
    )


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument(
        "widths", nargs="*", type=int, default=[64, 256], help="generator widths; the discriminator is half as wide"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_header("Width", "Plain, steps per second", "Plain, channels-last", "cgan", "Speedup", "Gradient error")
    for width in options.widths:
        benchmark_width(width, options.rounds)
