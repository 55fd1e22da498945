#include "noise.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace cgan::detail {
namespace {

using Uint64 = std::uint64_t;
using PhiloxBlock = std::array<Uint64, 4>;
__extension__ using Uint128 = unsigned __int128;

// Philox4x64-10 (Salmon et al., 2011), with the key (seed, 0).
PhiloxBlock compute_philox_block(Uint64 seed, Uint128 counter) {
    PhiloxBlock x = {Uint64(counter), Uint64(counter >> 64), 0, 0};
    Uint64 key[2] = {seed, 0};
    for (int round = 0; round < 10; ++round) {
        const Uint128 product0 = Uint128{0xD2E7470EE14C6C93} * x[0], product1 = Uint128{0xCA5A826395121157} * x[2];
        x = {Uint64(product1 >> 64) ^ x[1] ^ key[0], Uint64(product1), Uint64(product0 >> 64) ^ x[3] ^ key[1],
             Uint64(product0)};
        key[0] += 0x9E3779B97F4A7C15;
        key[1] += 0xBB67AE8584CAA73B;
    }
    return x;
}

template <std::size_t N>
double evaluate_polynomial(const double (&coefficients)[N], double x) {
    double sum = 0;
    for (double coefficient : coefficients) sum = sum * x + coefficient;
    return sum;
}

// Coefficients of Acklam's rational approximation of the normal quantile function, highest power first.
constexpr double kTailProbability = 0.02425;
constexpr double kCentralNumerator[] = {-39.69683028665376, 220.9460984245205,  -275.9285104469687,
                                        138.3577518672690,  -30.66479806614716, 2.506628277459239};
constexpr double kCentralDenominator[] = {-54.47609879822406, 161.5858368580409,  -155.6989798598866,
                                          66.80131188771972,  -13.28068155288572, 1.0};
constexpr double kTailNumerator[] = {-0.007784894002430293, -0.3223964580411365, -2.400758277161838,
                                     -2.549732539343734,    4.374664141464968,   2.938163982698783};
constexpr double kTailDenominator[] = {0.007784695709041462, 0.3224671290700398, 2.445134137142996, 3.754408661907416,
                                       1.0};

// Returns the standard normal quantile of the probability 0.5 + `centered`.
double compute_normal_quantile(double centered) {
    if (std::abs(centered) <= 0.5 - kTailProbability)
        return centered * evaluate_polynomial(kCentralNumerator, centered * centered) /
               evaluate_polynomial(kCentralDenominator, centered * centered);
    const double root = std::sqrt(-2 * std::log(0.5 - std::abs(centered)));
    return std::copysign(evaluate_polynomial(kTailNumerator, root) / evaluate_polynomial(kTailDenominator, root),
                         centered);
}

// Fills z [count, z_dim] with transform(u), where u is uniform on (-0.5, 0.5).
template <class Transform>
void fill_noise(Uint64 seed, Uint64 start, std::size_t count, std::size_t z_dim, float* z, Transform transform) {
    Uint128 counter = Uint128{start} * ((z_dim + 3) / 4);
    PhiloxBlock words{};
    for (std::size_t row = 0; row < count; ++row) {
        for (std::size_t i = 0; i < z_dim; ++i) {
            if (i % 4 == 0) words = compute_philox_block(seed, ++counter);
            *z++ = float(transform((double(words[i % 4] >> 12) + (0.5 - 0x1p51)) * 0x1p-52));
        }
    }
}

}  // namespace

void generate_normal_noise(std::uint64_t seed, std::uint64_t start, std::size_t count, std::size_t z_dim,
                           double truncation, float* z) {
    const double probability_mass = std::erf(truncation / std::sqrt(2.0));
    fill_noise(seed, start, count, z_dim, z, [=](double u) { return compute_normal_quantile(u * probability_mass); });
}

void generate_noise(Distribution distribution, std::uint64_t seed, std::uint64_t start, std::size_t count,
                    std::size_t z_dim, double truncation, float* z) {
    constexpr double kScaledTruncation = 2;
    if (distribution == Distribution::normal) {
        generate_normal_noise(seed, start, count, z_dim, truncation, z);
    } else if (distribution == Distribution::scaled) {
        generate_normal_noise(seed, start, count, z_dim, kScaledTruncation, z);
        std::for_each(z, z + count * z_dim, [=](float& value) { value *= float(truncation); });
    } else {
        const double low = distribution == Distribution::uniform ? -1 : 0;
        const double width = (1 - low) * std::min(truncation, 1.0), center = (low + 1) / 2;
        fill_noise(seed, start, count, z_dim, z, [=](double u) { return u * width + center; });
    }
}

}  // namespace cgan::detail
