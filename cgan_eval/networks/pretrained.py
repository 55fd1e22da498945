"""Features from a pretrained vision model, through transformers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cgan_base.dependencies import require_extra
from cgan_base.errors import InputError, format_list, get_first_line
from cgan_data.images.transforms import to_pillow
from cgan_eval.networks.cnn_training import CPU

DEFAULT_NETWORK = "facebook/dinov2-small"

_BATCH_SIZE = 32
_MIN_DINO_SIDE, _MAX_DINO_SIDE = 112, 224


class PretrainedNetwork:
    """`name` is a Hugging Face hub model or a directory. Only safetensors are loaded, and no remote code runs."""

    def __init__(self, name: str = DEFAULT_NETWORK, device: torch.device = CPU) -> None:
        self.name, self._device = name, device
        self._processor, model = _load_network(name)
        self._model = model.to(device)
        self.extract_features(np.zeros((1, 8, 8, 3), np.uint8))  # Rejects an unsuitable network before training.

    @torch.no_grad()
    def extract_features(self, images: np.ndarray, on_batch: Callable[[int], object] = lambda _: None) -> Tensor:
        """Return the features [N, D] of uint8 `images` [N, H, W, C], on the CPU. `on_batch` gets each batch's size."""
        features, options = [], self._get_resize_options(max(images.shape[1:3]))
        for start in range(0, len(images), _BATCH_SIZE):
            batch = [to_pillow(image).convert("RGB") for image in images[start : start + _BATCH_SIZE]]
            output = self._model(**self._processor(batch, return_tensors="pt", **options).to(self._device))
            if getattr(output, "pooler_output", None) is None:
                raise InputError(f"{self.name} has no pooler_output. Try --features {DEFAULT_NETWORK}.")
            features.append(output.pooler_output.flatten(1).clone())  # A view would keep all tokens in memory.
            on_batch(len(batch))
        return torch.cat(features).cpu()

    def _get_resize_options(self, image_side: int) -> dict[str, Any]:
        """DINOv2 accepts any multiple of its patch size, and upsampling to 112 px costs a quarter of 224 px."""
        config = self._model.config
        if not config.model_type.startswith("dinov2"):
            return {}
        side = round(min(max(image_side, _MIN_DINO_SIDE), _MAX_DINO_SIDE) / config.patch_size) * config.patch_size
        return {"size": {"height": side, "width": side}, "do_center_crop": False}


def _load_network(name: str) -> tuple[Any, Any]:
    """Return the image processor and the float32 model."""
    require_extra("train", "transformers")
    import transformers
    from huggingface_hub import try_to_load_from_cache
    from safetensors import SafetensorError

    logging = transformers.logging
    verbosity, shows_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # Suppresses the warning about unused classifier weights.
    logging.disable_progress_bar()
    try:
        # A cached network needs no connection, so an unreachable hub causes no retries.
        is_cached = not Path(name).is_dir() and isinstance(try_to_load_from_cache(name, "model.safetensors"), str)
        options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": is_cached}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
        model, loading_info = transformers.AutoModel.from_pretrained(
            name, config=config, use_safetensors=True, output_loading_info=True, dtype=torch.float32, **options
        )
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise InputError(_describe_load_error(name, error)) from None
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()
    if missing_keys := [key for key in loading_info["missing_keys"] if not key.endswith("num_batches_tracked")]:
        raise InputError(
            f"{name} has no weights for {format_list(sorted(missing_keys), 3)}, so its features would be random."
        )
    return processor, model


def _describe_load_error(name: str, error: Exception) -> str:
    from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError

    cause = error.__cause__ or error
    if isinstance(cause, LocalEntryNotFoundError):
        reason = "the Hugging Face hub is unreachable, and the network is not in its local cache."
    elif isinstance(cause, HFValidationError | RepositoryNotFoundError):
        reason = "it is neither a directory nor an accessible model on the Hugging Face hub."
    else:
        reason = get_first_line(error)
    return (
        f"Cannot load the pretrained network {name}: {reason}\n"
        "Pass --features with a directory that contains the network, or --features none to evaluate without one."
    )
