"""Generates parts on Ray Data. Each worker loads the model once and writes directly to the output."""

import logging
import os
import re
import secrets
import site
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from cgan_base.errors import CganError, InputError, get_first_line
from cgan_serve.generation.chunks import Sources, validate_pass_rates
from cgan_serve.generation.output.transaction import OutputTransaction
from cgan_serve.generation.parts import count_writers, generate_parts
from cgan_serve.model_file.container import ModelFile
from cgan_serve.sampler import Sampler

LOCAL_ADDRESS = "local"


class _Worker:
    def __init__(self, arguments_ref: Any) -> None:
        import ray

        self._model, self._output, self._device, self._threads, self._sources = ray.get(arguments_ref)

    @cached_property
    def _sampler(self) -> Sampler:
        """Created by the first task, because Ray prints the traceback of a constructor that raises, and retries it."""
        sampler = Sampler(self._model, self._device, self._threads)
        if self._device == "cuda":  # The driver may have no GPU, so it has not run the model.
            validate_pass_rates(sampler.executor, self._output.spec, self._sources)
        return sampler

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        generate_parts(self._sampler, self._output, batch["item"].tolist(), lambda _: None, self._sources)
        return batch


def generate_parts_on_ray(
    address: str,
    model: ModelFile,
    output: OutputTransaction,
    parts: Sequence[int],
    on_progress: Callable[[int], object],
    sources: Sources,
    device: str,
    threads: int | None,
) -> None:
    """Each worker gets `threads` cores, and one GPU on cuda. Ray restarts a dead worker and retries its parts."""
    with _connect_to_ray(address) as ray:
        cpu_count, gpu_count = (int(ray.cluster_resources().get(resource, 0)) for resource in ("CPU", "GPU"))
        gpus_per_worker = int(device == "cuda")
        if gpus_per_worker and not gpu_count:
            raise InputError(
                "The Ray cluster has no GPU. To use its CPUs, export the model with: cgan export CKPT --target cpu"
            )
        if threads is None:
            threads = _count_cores_per_gpu(ray.nodes()) if gpus_per_worker else 1
        if address == LOCAL_ADDRESS and threads > cpu_count:
            raise InputError(f"threads={threads} (--threads) exceeds the {cpu_count} cores of the local Ray cluster.")
        worker_count = min(cpu_count // threads, gpu_count if gpus_per_worker else cpu_count, len(parts))
        part_dataset = ray.data.from_items(list(parts), override_num_blocks=len(parts))
        context = part_dataset.context
        context.enable_progress_bars = context.print_on_execution_start = False
        # `max_size` exceeds the current core count so that an autoscaling cluster can add workers.
        pool = ray.data.ActorPoolStrategy(
            min_size=1,
            initial_size=max(worker_count, 1),
            max_size=len(parts),
            max_tasks_in_flight_per_actor=1,
        )
        arguments_ref = ray.put((model, output, device, threads, sources))
        # A row is a part index. One writer thread cannot keep up with a GPU, so a GPU task has several parts.
        batch_size = min(count_writers(device, threads), len(parts) // max(worker_count, 1)) if gpus_per_worker else 1
        finished_parts = part_dataset.map_batches(
            _Worker,
            batch_size=batch_size,
            compute=pool,
            num_cpus=threads,
            num_gpus=gpus_per_worker,
            fn_constructor_args=[arguments_ref],
        )
        try:
            for row in finished_parts.iter_rows():
                on_progress(len(output.spec.get_part_rows(row["item"])))
        except ray.exceptions.RayError as error:
            raise CganError(f"A Ray worker failed: {_extract_cause(str(error))}") from error


def _extract_cause(traceback_text: str) -> str:
    """Return the message of the worker's last exception. Ray appends its own exceptions and notes to the traceback."""
    messages = re.findall(r"^(?!ray\.)[\w.]*(?:Error|Exception): (.+)$", traceback_text, re.MULTILINE)
    return messages[-1] if messages else traceback_text.strip().splitlines()[-1]


def _count_cores_per_gpu(nodes: Sequence[dict[str, Any]]) -> int:
    """Return the minimum over the GPU nodes, so that every GPU gets a worker. One core cannot saturate a GPU."""
    resources = [node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("GPU")]
    return max(1, min(int(node.get("CPU", 0) // node["GPU"]) for node in resources))


@contextmanager
def _connect_to_ray(address: str) -> Iterator[Any]:
    """Yield the connected `ray` module. An existing connection is reused and left open."""
    # Ray logs an error on every run when Ray Data starts its workers, so the backend log level is raised.
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_BACKEND_LOG_LEVEL": "fatal"}
    if address == LOCAL_ADDRESS:
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Despite its name, this binds to loopback only.
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # Ray's processes share no HOME for a token file.
    with patch.dict(os.environ, environment | dict(os.environ)):
        import ray
        import ray.data

        if ray.is_initialized():
            yield ray
            return
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        try:
            with tempfile.TemporaryDirectory() as temp_home:
                log_options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
                try:
                    if address == LOCAL_ADDRESS:
                        _start_local_cluster(ray, Path(temp_home), log_options)
                    else:
                        ray.init(address, **log_options)
                except (ConnectionError, ValueError) as error:
                    raise CganError(f"Cannot connect to Ray at {address}: {get_first_line(error)}") from None
                yield ray
        finally:
            ray.shutdown()


def _start_local_cluster(ray: Any, temp_home: Path, options: dict[str, Any]) -> None:
    """Without this file in HOME, Ray queries the cloud metadata service, even with usage statistics disabled."""
    (temp_home / "ray_bootstrap_config.yaml").write_text("{}")
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}  # Workers may need object store credentials from it.
    with patch.dict(os.environ, HOME=str(temp_home), PYTHONUSERBASE=site.getuserbase()):
        ray.init(LOCAL_ADDRESS, include_dashboard=False, runtime_env=runtime_env, **options)
