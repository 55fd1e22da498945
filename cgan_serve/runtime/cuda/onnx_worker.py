"""Runs the model's ONNX graph through onnxruntime's CUDA provider, padded to a few fixed batch sizes."""

from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from cgan_base.errors import CganError, get_first_line
from cgan_serve.model_file.container import ModelFile
from cgan_serve.model_file.metadata import Metadata
from cgan_serve.runtime.cuda.stream import CudaStream, HostStream
from cgan_serve.runtime.session import import_onnxruntime, open_session

_MAX_BATCH_SIZE, _BATCH_BYTES, _BATCH_SIZE_FACTOR = 1024, 512 * 2**20, 8
_NON_REPLAYABLE_OPERATORS = ("GatherND", "NonZero", "Compress")
"""Their CUDA kernels copy from or to host memory that has been freed when a graph replays."""
_NO_GRAPH_ID = -1


def get_batch_sizes(metadata: Metadata) -> list[int]:
    """Return 1, 8, 64 and so on, up to the largest power of two whose working memory fits in `_BATCH_BYTES`."""
    max_size = min(1 << (max(_BATCH_BYTES // metadata.working_bytes, 1).bit_length() - 1), _MAX_BATCH_SIZE)
    return [
        *(_BATCH_SIZE_FACTOR**power for power in range(max_size.bit_length()) if _BATCH_SIZE_FACTOR**power < max_size),
        max_size,
    ]


class _BoundBatch:
    """Device buffers for one batch size. A graph replays on the addresses that it captured, so they never move."""

    def __init__(self, session: Any, metadata: Metadata, size: int, device: str) -> None:
        onnxruntime = import_onnxruntime()
        self._session, self._binding = session, session.io_binding()
        self._options = {use_graph: onnxruntime.RunOptions() for use_graph in (False, True)}
        for use_graph, options in self._options.items():
            options.add_run_config_entry("gpu_graph_id", str(size if use_graph else _NO_GRAPH_ID))
        *self.inputs, self.output = (
            onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((size, *spec.shape), spec.dtype), device, 0)
            for spec in (*metadata.inputs, metadata.output)
        )
        for spec, value in zip(metadata.inputs, self.inputs, strict=True):
            self._binding.bind_ortvalue_input(spec.name, value)
        self._binding.bind_ortvalue_output(metadata.output.name, self.output)

    def run(self, use_graph: bool) -> None:
        """The first call with `use_graph` captures the graph."""
        self._session.run_with_iobinding(self._binding, self._options[use_graph])


class OnnxWorker:
    """A session on a dedicated thread, because onnxruntime stores captured graphs per thread."""

    def __init__(self, model: ModelFile, device: str) -> None:
        self._model, self._device = model, device
        self._stream = CudaStream() if device == "cuda" else HostStream()
        self.batch_sizes = get_batch_sizes(model.metadata)
        self._staged_inputs = [
            self._stream.allocate_host((self.batch_sizes[-1], *spec.shape), spec.dtype)
            for spec in model.metadata.inputs
        ]
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="cgan-gpu")
        self.use_graphs = not any(map(model.may_use, _NON_REPLAYABLE_OPERATORS))
        error = self._thread.submit(self._open_session).exception()
        if error and self.use_graphs:  # onnxruntime does not capture a graph that has operators on the CPU.
            self.use_graphs = False
            error = self._thread.submit(self._open_session).exception()
        if isinstance(error, CganError):
            raise error
        if error:
            raise CganError(f"{model.name} does not run on the GPU: {get_first_line(error)}")

    def _open_session(self) -> None:
        model = self._model
        options = {
            # TF32 would cost an fp32 file its precision, but disabling it disables the tensor cores for fp16 too.
            "use_tf32": str(int(model.metadata.precision == "fp16")),
            "prefer_nhwc": "1",
            "enable_cuda_graph": str(int(self.use_graphs)),
        }
        session = open_session(model.content, model.name, cuda=options if self._device == "cuda" else None)
        model.validate_signature(session)
        self._batches = {size: _BoundBatch(session, model.metadata, size, self._device) for size in self.batch_sizes}
        for batch in reversed(self._batches.values()):
            batch.run(self.use_graphs)

    def run(self, z: np.ndarray, conditions: np.ndarray, destination: int) -> None:
        future = self._thread.submit(self._run, z, conditions, destination)
        try:
            future.result()
        finally:  # After KeyboardInterrupt, the thread may still be writing to `destination`.
            wait([future])

    def _run(self, z: np.ndarray, conditions: np.ndarray, destination: int) -> None:
        """The padding rows of the batch keep the inputs of earlier calls."""
        count, stream = len(z), self._stream
        batch = self._batches[min(size for size in self.batch_sizes if size >= count)]
        for value, staged, array in zip(batch.inputs, self._staged_inputs, (z, conditions), strict=True):
            staged[:count] = array
            stream.copy(value.data_ptr(), staged.ctypes.data, staged[:count].nbytes)
        stream.synchronize()
        batch.run(self.use_graphs)
        stream.copy(destination, batch.output.data_ptr(), count * self._model.metadata.output.bytes)
        stream.synchronize()
