import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cgan_serve import InputError, Sampler
from cgan_serve.model_file import noise
from cgan_serve.model_file.container import ModelFile
from cgan_serve.request import ImageRequest, create_request, resolve_labels
from tests.support.networks import get_max_pixel_difference, replace_metadata, run_to_pixels


@given(st.integers(1, 700), st.integers(0, 10**12), st.integers(1, 3), st.none() | st.floats(0.1, 3))
@settings(max_examples=20)
def test_image_depends_only_on_seed_index_label_and_truncation(generator, model, count, start, threads, truncation):
    labels = np.random.default_rng(count).integers(3, size=count)
    images = Sampler(model, threads=threads).sample(labels, seed=5, start=start, truncation=truncation)
    z = noise.generate_normal_noise(5, start + np.arange(count), 8, truncation)
    assert images.dtype == np.uint8
    assert get_max_pixel_difference(images, run_to_pixels(generator, z, labels)) <= 1


def test_string_is_class_name_and_integer_is_label(sampler):
    assert sampler.classes == ["cat", "dog", "0"]
    assert resolve_labels(sampler.metadata, ["0", 0, "dog", np.int8(1), np.str_("cat")]).tolist() == [2, 0, 1, 1, 0]
    assert (
        resolve_labels(sampler.metadata, np.array(["0", "cat"])).tolist()
        == resolve_labels(sampler.metadata, torch.tensor([2, 0])).tolist()
        == [2, 0]
    )
    assert sampler.sample("dog").shape == sampler.sample(1).shape == (1, 16, 16, 3)
    assert sampler.sample([]).shape == (0, 16, 16, 3)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["Dog"], {}, "Unknown class 'Dog'. Did you mean 'dog'"),
        (["1"], {}, "Unknown class '1'"),
        ([-1], {}, "Label -1 is out of range.* 0 to 2"),
        (np.array([0, 3]), {}, "Label 3 is out of range"),
        ([2**70], {}, "out of range"),
        ([1.0], {}, "not 1.0"),
        (np.array([True]), {}, "not True"),
        ({"cat": 5}, {}, "Give a class"),
        (np.zeros((2, 2), int), {}, "flat list"),
        ([0], {"seed": -1}, "seed must be"),
        ([0], {"seed": 1.5}, "seed must be"),
        ([0], {"start": -1}, "start must be"),
        ([0], {"truncation": float("nan")}, "truncation must be"),
        ([0], {"z": np.zeros((1, 9))}, r"shape \[1, 8\]"),
        ([0], {"z": np.full((1, 8), 1e300)}, "NaN or infinity"),
        ([0], {"z": np.zeros((1, 8)), "seed": 0}, "cannot be combined"),
        (np.broadcast_to(0, 10**8), {}, "16 GiB"),
    ],
)
def test_invalid_sample_arguments_raise_input_error(sampler, labels, options, message):
    with pytest.raises(InputError, match=message):
        sampler.sample(labels, **options)


def test_executor_generates_arbitrary_indices_and_concatenates_requests(sampler):
    labels, indices = np.arange(50) % 3, np.random.default_rng(0).permutation(50)
    expected = sampler.sample(labels, seed=4, truncation=0.5)[indices]
    request = ImageRequest(labels[indices], indices, seed=4, truncation=0.5)
    assert get_max_pixel_difference(sampler.executor.run_request(request), expected) <= 1
    z_request = create_request(sampler.metadata, labels[indices], z=noise.generate_normal_noise(4, indices, 8, 0.5))
    parts = request.select_rows(slice(0, 5)), z_request.select_rows(slice(5, 9)), request.select_rows(slice(9, 50))
    assert get_max_pixel_difference(sampler.executor.run_job(*parts), expected) <= 1


def test_random_seed_is_drawn_and_reported_by_default(sampler):
    first, seed = sampler.sample([0, 1]), sampler.last_seed
    assert 0 <= seed < 2**53
    assert get_max_pixel_difference(first, sampler.sample([0, 1])) > 10
    assert get_max_pixel_difference(first, sampler.sample([0, 1], seed=seed)) == 0


def test_sampler_is_thread_safe(sampler, monkeypatch):
    monkeypatch.setattr("cgan_serve.runtime.cpu_executor._MIN_INTRA_OP_WEIGHT_BYTES", 0)

    def sample_with_seed(seed):
        images = sampler.sample(np.arange([1, 1, 5, 300][seed % 4]) % 3, seed=seed)
        assert sampler.last_seed == seed
        return images

    with ThreadPoolExecutor(8) as pool:
        concurrent_results = list(pool.map(sample_with_seed, range(80)))
    assert (
        max(get_max_pixel_difference(images, sample_with_seed(seed)) for seed, images in enumerate(concurrent_results))
        <= 1
    )


def test_peak_memory_is_close_to_result_size(sampler):
    labels = np.zeros(40_000, np.int64)
    tracemalloc.start()
    images = sampler.sample(labels, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes + 1_000_000


def test_pickled_sampler_does_not_need_model_file(model, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(model.read_bytes())
    original = Sampler(path, threads=3)
    path.unlink()
    restored = pickle.loads(pickle.dumps(original))
    assert restored.executor.threads == 3
    assert get_max_pixel_difference(restored.sample([0, 2], seed=1), original.sample([0, 2], seed=1)) == 0


@given(st.sampled_from([1, 2, 7, 64, 1000]), st.integers(1, 4))
@settings(max_examples=15)
def test_shards_are_balanced_and_partition_the_sequence(sampler, size, shard_count):
    expected = sampler.sample(np.arange(3 * size * shard_count) % 3, seed=9).reshape(size, shard_count, 3, 16, 16, 3)
    for shard in range(shard_count):
        images, labels = zip(*islice(sampler.batches(size, seed=9, shard=(shard, shard_count)), 3), strict=True)
        assert {len(batch) for batch in images} == {size}
        assert np.concatenate(labels).tolist() == [0, 1, 2] * size
        assert get_max_pixel_difference(np.concatenate(images), expected[:, shard].reshape(-1, 16, 16, 3)) <= 1


def test_batches_cycle_through_classes_from_start_as_tensors(sampler):
    images, labels = next(sampler.batches(5, seed=9, classes=["0", 0], start=10**12 + 1, to="torch"))
    assert (images.dtype, labels.dtype, labels.tolist()) == (torch.uint8, torch.int64, [0, 2, 0, 2, 0])
    assert get_max_pixel_difference(images.numpy(), sampler.sample(labels, seed=9, start=10**12 + 1)) <= 1


def test_start_resumes_a_shard_and_data_loader_workers_divide_the_rest(sampler, monkeypatch):
    options = {"seed": 9, "shard": (1, 3), "classes": ["dog", "cat"]}
    expected = next(sampler.batches(19, **options))[0][7:]
    assert get_max_pixel_difference(next(sampler.batches(12, start=7, **options))[0], expected) <= 1
    for index in range(2):
        monkeypatch.setattr("cgan_serve.batch_iterator.get_data_loader_worker", lambda index=index: (index, 2))
        images, labels = next(sampler.batches(6, start=7, **options))
        assert labels.tolist() == [0, 1] * 3
        assert (
            get_max_pixel_difference(images, expected.reshape(3, 2, 2, 16, 16, 3)[:, index].reshape(images.shape)) <= 1
        )


@pytest.mark.parametrize("distribution", ["normal", "uniform01"])
def test_get_noise_returns_the_z_that_sample_uses(model, distribution):
    sampler = Sampler(replace_metadata(model, noise={"version": 1, "distribution": distribution, "truncation": 0.5}))
    for options in ({"seed": 3}, {"seed": 3, "start": 10**9, "truncation": float("inf")}):
        z = sampler.get_noise(3, **options)
        assert (z.shape, z.dtype, sampler.z_dim) == ((3, 8), np.float32, 8)
        assert np.array_equal(sampler.sample([0, 1, 2], z=z), sampler.sample([0, 1, 2], **options))
    assert np.array_equal(sampler.get_noise(2), sampler.get_noise(2, seed=sampler.last_seed))
    assert sampler.get_noise(0).shape == (0, 8)
    for count in (-1, 1.5, 10**12):
        with pytest.raises(InputError, match="count must be"):
            sampler.get_noise(count)


def test_batch_iterator_reports_seed_and_resumes_after_pickling(sampler):
    batches = sampler.batches(4)
    assert get_max_pixel_difference(next(batches)[0], sampler.sample([0, 1, 2, 0], seed=batches.seed)) <= 1
    assert get_max_pixel_difference(next(pickle.loads(pickle.dumps(batches)))[0], next(batches)[0]) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": (0, 2)}, "need a seed"),
        ({"shard": (2, 2), "seed": 1}, "from 0 to 1"),
        ({"batch_size": 0}, "batch_size"),
        ({"classes": []}, "classes is empty"),
        ({"classes": ["cats"]}, "Did you mean 'cat'"),
        ({"start": -1}, "start must be"),
        ({"start": 2**63}, "start must be"),
        ({"to": "jax"}, "Unknown result type"),
    ],
)
def test_invalid_batches_arguments_raise_before_iteration(sampler, options, message):
    with pytest.raises(InputError, match=message):
        sampler.batches(**{"batch_size": 4} | options)


@given(st.data())
@settings(max_examples=60)
def test_flipped_bit_or_truncated_file_is_rejected(model, tmp_path_factory, data):
    content = bytearray(model.read_bytes())
    position = data.draw(st.integers(0, len(content) - 1) | st.integers(len(content) - 700, len(content) - 1))
    if data.draw(st.booleans()):
        content[position] ^= 1 << data.draw(st.integers(0, 7))
    else:
        del content[position:]
    (path := tmp_path_factory.getbasetemp() / "corrupt.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"corrupt\.onnx is (corrupt|not a cgan model, or is truncated)"):
        Sampler(path)


def test_error_identifies_type_of_invalid_model_file(model, tmp_path):
    plain_onnx, model_file = onnx.load(model), ModelFile.read(model)
    del plain_onnx.metadata_props[:]
    onnx.save(plain_onnx, tmp_path / "foreign.onnx")
    torch.save({}, tmp_path / "ckpt.pt")
    (tmp_path / "newer.onnx").write_bytes(replace_metadata(model, format_version=99))
    (tmp_path / "no-graph.onnx").write_bytes(ModelFile.from_onnx("", b"", model_file.metadata).content)
    for name, message in {
        "foreign.onnx": "not a cgan model",
        "ckpt.pt": "run: cgan export",
        "newer.onnx": "model format 99.*Upgrade",
        "no-graph.onnx": "cannot load",
        "missing.onnx": "No such file",
        ".": "Cannot read the model",
    }.items():
        with pytest.raises(InputError, match=message):
            Sampler(tmp_path / name)
