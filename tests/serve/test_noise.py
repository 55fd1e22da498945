import json
import subprocess
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cgan_serve.model_file import noise
from cgan_serve.model_file.metadata import Noise
from tests.support.paths import ROOT

VECTORS = json.loads((ROOT / "tests/noise_vectors.json").read_text())
UNIFORM_VECTORS = json.loads((ROOT / "tests/uniform_noise_vectors.json").read_text())


def compute_philox(counter, key):
    """Philox4x64-10 in Python integers, independent of numpy's implementation."""
    mask = 2**64 - 1
    x, keys = [counter >> 64 * word & mask for word in range(4)], [key, 0]
    for _ in range(10):
        first, second = 0xD2E7470EE14C6C93 * x[0], 0xCA5A826395121157 * x[2]
        x = [second >> 64 ^ x[1] ^ keys[0], second & mask, first >> 64 ^ x[3] ^ keys[1], first & mask]
        keys = [keys[0] + 0x9E3779B97F4A7C15 & mask, keys[1] + 0xBB67AE8584CAA73B & mask]
    return x


def compute_documented_normal(seed, index, z_dim, truncation):
    block_count, normal = -(-z_dim // 4), NormalDist()
    words = [word for block in range(block_count) for word in compute_philox(index * block_count + block + 1, seed)]
    mass = 1 if truncation is None else 2 * normal.cdf(truncation) - 1
    return [normal.inv_cdf(0.5 + (((word >> 12) + 0.5) / 2**52 - 0.5) * mass) for word in words[:z_dim]]


@given(
    st.integers(0, 2**64 - 1),
    st.lists(st.integers(0, 5) | st.integers(0, noise.MAX_INDEX), min_size=1, max_size=6),
    st.integers(1, 130),
    st.none() | st.floats(0.01, 6),
)
def test_normal_noise_matches_definition_for_indices_in_any_order(seed, indices, z_dim, truncation):
    expected = [compute_documented_normal(seed, index, z_dim, truncation) for index in indices]
    np.testing.assert_allclose(
        noise.generate_normal_noise(seed, np.array(indices), z_dim, truncation), expected, atol=1e-6
    )


@pytest.mark.parametrize("vector", VECTORS)
def test_normal_noise_matches_test_vectors(vector):
    z = noise.generate_normal_noise(vector["seed"], np.array([vector["index"]]), len(vector["z"]), vector["truncation"])
    np.testing.assert_allclose(z[0], vector["z"], atol=1e-6)


def test_noise_is_standard_normal_and_truncation_does_not_clip():
    z = noise.generate_normal_noise(3, np.arange(4000), 50)
    assert abs(z.mean()) < 0.01 and abs(z.std() - 1) < 0.01 and np.abs(z).max() > 4
    magnitudes = np.abs(noise.generate_normal_noise(3, np.arange(4000), 50, 0.7))
    assert 0.699 < magnitudes.max() <= np.float32(0.7)
    assert (magnitudes > 0.69).mean() < 0.02


def compute_documented_uniform(distribution, seed, index, z_dim, truncation):
    block_count = -(-z_dim // 4)
    words = [word for block in range(block_count) for word in compute_philox(index * block_count + block + 1, seed)]
    values = [(((word >> 12) + 0.5) / 2**52 - 0.5) * min(truncation or 1, 1) for word in words[:z_dim]]
    return [2 * u if distribution == "uniform" else 0.5 + u for u in values]


@given(
    st.sampled_from(["uniform", "uniform01"]),
    st.lists(
        st.tuples(st.integers(0, 2**64 - 1), st.integers(0, noise.MAX_INDEX - 1), st.none() | st.floats(0.01, 3)),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 9),
)
def test_uniform_noise_matches_definition_for_several_ranges(distribution, requests, z_dim):
    ranges = [noise.NoiseRange(seed, start, 2, truncation) for seed, start, truncation in requests]
    expected = [
        compute_documented_uniform(distribution, seed, index, z_dim, truncation)
        for seed, start, truncation in requests
        for index in (start, start + 1)
    ]
    np.testing.assert_array_equal(
        Noise(distribution=distribution).generate_z(ranges, z_dim), np.float32(expected), strict=True
    )


def test_uniform_noise_matches_test_vectors_in_python_and_cpp(tmp_path):
    program = tmp_path / "print-noise"
    sources = ROOT / "cpp/tests/print_uniform_noise.cpp", ROOT / "cpp/src/noise.cpp"
    subprocess.run(["c++", "-std=c++17", *sources, "-o", program], check=True)
    for vector in UNIFORM_VECTORS:
        distribution, seed, index, truncation, expected = vector.values()
        ranges = [noise.NoiseRange(seed, index, 1, truncation)]
        python_z = Noise(distribution=distribution).generate_z(ranges, len(expected))[0]
        arguments = map(str, (distribution, seed, index, len(expected), truncation or "inf"))
        cpp_z = np.float32(subprocess.check_output([program, *arguments]).split())
        np.testing.assert_allclose([python_z, cpp_z], [expected, expected], atol=1e-7)
