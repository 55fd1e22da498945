"""A Hugging Face cache with a randomly initialized, shallow ResNet in place of the `photo` preset's network."""

import torch
from safetensors.torch import save_file

from cgan_train.config.schema import Config
from cgan_train.networks.pretrained_resnet import STAGE_CHANNELS

COMMIT = "0" * 40


def write_hub_cache(cache_directory):
    layers, in_channels = [("conv1", "bn1", (64, 3, 7, 7))], 64
    for number, channels in enumerate(STAGE_CHANNELS, 1):
        block = f"layer{number}.0"
        layers.append((f"{block}.conv1", f"{block}.bn1", (channels, in_channels, 3, 3)))
        layers.append((f"{block}.conv2", f"{block}.bn2", (channels, channels, 3, 3)))
        if number > 1:
            layers.append((f"{block}.downsample.0", f"{block}.downsample.1", (channels, in_channels, 1, 1)))
        in_channels = channels
    weights, rng = {}, torch.Generator().manual_seed(0)
    for conv_name, norm_name, shape in layers:
        weights[f"{conv_name}.weight"] = torch.nn.init.kaiming_normal_(torch.empty(shape), generator=rng)
        weights |= torch.nn.BatchNorm2d(shape[0]).state_dict(prefix=f"{norm_name}.")
    repository = cache_directory / f"models--{Config.model_fields['features'].default.replace('/', '--')}"
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    save_file(weights, repository / "snapshots" / COMMIT / "model.safetensors")
