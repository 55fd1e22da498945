// Noise as a function of (seed, index, truncation). docs/model-file.md defines it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cgan::detail {

// The model metadata's `noise.distribution`. `scaled` is the truncation times a normal that is truncated at 2.
enum class Distribution { normal, scaled, uniform, uniform01 };

// Fills z [count, z_dim] for the indices start, start + 1, ... An infinite `truncation` disables truncation.
void generate_normal_noise(std::uint64_t seed, std::uint64_t start, std::size_t count, std::size_t z_dim,
                           double truncation, float* z);

// Like generate_normal_noise, for any distribution.
void generate_noise(Distribution distribution, std::uint64_t seed, std::uint64_t start, std::size_t count,
                    std::size_t z_dim, double truncation, float* z);

}  // namespace cgan::detail
