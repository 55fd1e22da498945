#include "reference_pixels.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "noise.hpp"
#include "status_error.hpp"

namespace cgan::detail {
namespace {

using Table = std::vector<std::vector<double>>;

constexpr std::size_t kImageCount = 4;
constexpr double kMaxRmsErrorFp32 = 1, kMaxRmsErrorFp16 = 4.5;  // Per image, in grey levels.

double get_grey_level(const ModelFile& model, const char* image, std::size_t index) {
    if (!model.has_float_output) return static_cast<unsigned char>(image[index]);
    float value;
    std::memcpy(&value, image + index * sizeof value, sizeof value);
    return (value + 1) * 127.5;
}

template <class Value>
void fill_condition(const std::vector<double>& pattern, std::size_t byte_count, char* condition) {
    for (std::size_t i = 0; i < byte_count / sizeof(Value); ++i) {
        const auto value = static_cast<Value>(pattern[i % pattern.size()]);
        std::memcpy(condition + i * sizeof value, &value, sizeof value);
    }
}

// Returns `count` conditions. Row i is that of reference image (first + i) mod patterns.size().
std::vector<char> make_conditions(const Condition& condition, const Table& patterns, std::size_t first,
                                  std::size_t count) {
    const auto fill = condition.type == CGAN_LABEL    ? fill_condition<std::int64_t>
                      : condition.type == CGAN_VECTOR ? fill_condition<float>
                                                      : fill_condition<std::uint8_t>;
    std::vector<char> conditions(count * condition.bytes);
    for (std::size_t i = 0; i < count; ++i)
        fill(patterns[(first + i) % patterns.size()], condition.bytes, conditions.data() + i * condition.bytes);
    return conditions;
}

std::vector<float> make_noise(const ModelFile& model, std::size_t count) {
    std::vector<float> z(count * model.z_dim);
    generate_noise(model.distribution, 0, 0, count, model.z_dim, model.truncation, z.data());
    return z;
}

// Computes the expected output on the CPU, for a file that stores no reference pixels.
ReferencePixels compute_reference_on_cpu(const Runtime& runtime, const ModelFile& model) {
    ReferencePixels reference;
    for (std::size_t i = 0; i < kImageCount; ++i)
        reference.patterns.push_back({double(i % std::max<std::size_t>(model.classes.size(), 1))});
    const auto conditions = make_conditions(model.condition, reference.patterns, 0, kImageCount);
    std::vector<char> images(kImageCount * model.image_bytes);
    Session(runtime, model, 1)
        .run(make_noise(model, kImageCount).data(), conditions.data(), kImageCount, images.data());
    for (std::size_t i = 0; i < kImageCount; ++i) {
        auto& pixels = reference.pixels.emplace_back();
        for (std::size_t index = 0; index < model.get_values_per_image(); ++index)
            pixels.push_back(get_grey_level(model, images.data() + i * model.image_bytes, index));
    }
    return reference;
}

}  // namespace

void verify_gpu(const Runtime& runtime, const ModelFile& model, Executor& executor) {
    auto stored_reference = model.parse_reference_pixels();
    const ReferencePixels reference =
        stored_reference ? std::move(*stored_reference) : compute_reference_on_cpu(runtime, model);
    const std::size_t image_count = reference.pixels.size();
    const std::vector<float> z = make_noise(model, image_count);
    const double tolerance = model.precision == "fp16" ? kMaxRmsErrorFp16 : kMaxRmsErrorFp32;
    // Each batch starts at a different reference image than the previous one, so that a stale buffer fails the check.
    std::size_t first = 0;
    for (const std::size_t count : executor.get_gpu_batch_sizes()) {
        const auto copy_noise = [&](std::size_t row, std::size_t row_count, float* destination) {
            for (std::size_t i = 0; i < row_count; ++i)
                std::copy_n(&z[(first + row + i) % image_count * model.z_dim], model.z_dim,
                            destination + i * model.z_dim);
        };
        std::vector<char> images(count * model.image_bytes);
        executor.run(copy_noise, make_conditions(model.condition, reference.patterns, first, count).data(), count,
                     images.data());
        for (std::size_t row = 0; row < count; ++row) {
            const auto& expected = reference.pixels[(first + row) % image_count];
            double squared_error_sum = 0;
            for (std::size_t i = 0; i < expected.size(); ++i) {
                const double level = get_grey_level(model, &images[row * model.image_bytes], i * reference.stride);
                squared_error_sum += (level - expected[i]) * (level - expected[i]);
            }
            if (const double error = std::sqrt(squared_error_sum / double(expected.size())); !(error <= tolerance))
                throw_error(CGAN_FAILED, "The GPU computes wrong images for ", model.name, ": in a batch of ", count,
                            ", an image differs from the model's reference pixels by ", error,
                            " grey levels (root mean square), where ", model.precision, " allows ", tolerance, ".");
        }
        ++first;
    }
}

}  // namespace cgan::detail
