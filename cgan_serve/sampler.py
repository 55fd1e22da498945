"""The Python interface to a model file."""

import threading
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cgan_base.errors import make_unknown_choice_error
from cgan_base.hardware import resolve_threads
from cgan_base.validation import validate_int
from cgan_serve.batch_iterator import BatchIterator, get_data_loader_worker
from cgan_serve.model_file.container import DEMO, ModelFile, ModelSource
from cgan_serve.request import Inputs, Labels, create_request, resolve_labels, resolve_noise_range
from cgan_serve.runtime import tensors
from cgan_serve.runtime.cpu_executor import CpuExecutor
from cgan_serve.runtime.cuda.executor import CudaExecutor
from cgan_serve.runtime.devices import choose_device
from cgan_serve.runtime.executor import Executor

Model = ModelSource | ModelFile

_MAX_NOISE_VALUES = 2**28


class Sampler:
    """Generates labeled images from a model file: a path, the file's bytes, or hf://OWNER/REPO/FILE.

    `Sampler()` opens the bundled Fashion-MNIST model.

    An image is a function of (model, seed, index, label, truncation). A sampler may be shared between threads,
    pickled, and used in both processes after a fork.
    """

    def __init__(self, model: Model = DEMO, device: str = "auto", threads: int | None = None) -> None:
        self.model = model if isinstance(model, ModelFile) else ModelFile.read(model)
        self.metadata = self.model.metadata
        self.device, device_note = choose_device(device, self.model)
        self._requested_threads = threads
        self._thread_state = threading.local()
        self._executor = self._create_executor()
        self.note = " ".join(filter(None, (device_note, self._executor.note))) or None
        """A message if the file is tuned for a device other than `device`, or runs in a slower mode."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.device, self._requested_threads)

    def _create_executor(self) -> Executor:
        threads = resolve_threads(self._requested_threads)
        if self._requested_threads is None:
            threads = max(1, threads // get_data_loader_worker()[1])
        return CudaExecutor(self.model, threads) if self.device == "cuda" else CpuExecutor(self.model, threads)

    def _get_executor(self) -> Executor:
        if self._executor.is_inherited:
            self._executor = self._create_executor()
        return self._executor

    @property
    def executor(self) -> Executor:
        """This process's executor. A forked child creates its own on first use."""
        return self._get_executor()

    @property
    def classes(self) -> list[str]:
        """The class names, in label order."""
        return list(self.metadata.classes)

    @property
    def z_dim(self) -> int:
        """The length of one image's noise vector."""
        return self.metadata.z_dim

    @property
    def last_seed(self) -> int | None:
        """The seed of this thread's latest `sample` or `get_noise` call, or None if that call passed `z`."""
        return getattr(self._thread_state, "seed", None)

    def get_noise(
        self, count: int, *, seed: int | None = None, start: int = 0, truncation: float | None = None
    ) -> np.ndarray:
        """Return the z that `sample` uses for `count` images with the same arguments: float32 [count, z_dim]."""
        count = validate_int("count", count, 0, _MAX_NOISE_VALUES // self.z_dim)
        noise_range = resolve_noise_range(self.metadata, count, seed, start, truncation)
        self._thread_state.seed = noise_range.seed
        return self.metadata.generate_z([noise_range])

    def sample(
        self,
        labels: Labels | None = None,
        *,
        seed: int | None = None,
        start: int = 0,
        truncation: float | None = None,
        z: ArrayLike | None = None,
        inputs: Inputs | None = None,
        to: str = "numpy",
    ) -> Any:
        """Return one image per class name or label: uint8 [N, H, W, C], or float32 [N, C, H, W] if exported as such.

        The images have the indices `start`, `start` + 1, and so on. Without `seed`, a random seed is drawn and stored
        in `last_seed`. `z` [N, z_dim] replaces the noise, so it excludes `seed`, `start` and `truncation`. A model that
        is conditioned on input images, masks or vectors takes those as `inputs`, instead of `labels`. `to="torch"`
        returns a tensor, which stays on the GPU if it was computed there.
        """
        request = create_request(
            self.metadata, labels, seed=seed, start=start, truncation=truncation, z=z, inputs=inputs
        )
        _validate_result_type(to)
        executor, keep_on_gpu = self._get_executor(), to == "torch" and self.device == "cuda"
        images = executor.allocate_images(len(request.conditions))
        if keep_on_gpu:
            images = tensors.allocate_gpu_tensor(images.shape, self.metadata.output.dtype)
        self._thread_state.seed = request.seed
        executor.run_request(request, images)
        return tensors.import_torch().from_numpy(images) if to == "torch" and not keep_on_gpu else images

    def batches(
        self,
        batch_size: int,
        *,
        seed: int | None = None,
        shard: tuple[int, int] = (0, 1),
        truncation: float | None = None,
        classes: Labels | None = None,
        start: int = 0,
        to: str = "numpy",
    ) -> BatchIterator:
        """Return an infinite, class-balanced, prefetching iterator of (images, labels), with a `seed` attribute.

        `shard` is (index, count). The shards of one seed share no image, and DataLoader workers subdivide their shard.
        The images cycle through `classes`, which are names or labels. `start` skips that many images of the shard.
        `to="torch"` yields tensors on the sampler's device.
        """
        _validate_result_type(to)
        return BatchIterator(
            self._get_executor,
            batch_size=batch_size,
            labels=resolve_labels(self.metadata, range(len(self.metadata.classes)) if classes is None else classes),
            seed=seed,
            start=start,
            shard=shard,
            truncation=self.metadata.noise.resolve_truncation(truncation),
            torch_device=self.device if to == "torch" else None,
        )


def _validate_result_type(to: str) -> None:
    if to not in ("numpy", "torch"):
        raise make_unknown_choice_error("result type", to, ["numpy", "torch"])
