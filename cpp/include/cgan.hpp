// A header-only C++17 wrapper of cgan.h, with an RAII sampler, std::vector results and exceptions.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "cgan.h"

namespace cgan {

class Error : public std::runtime_error {
  public:
    Error(cgan_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
    cgan_status status() const noexcept { return status_; }

  private:
    cgan_status status_;
};

struct Options : cgan_options {
    Options() : cgan_options CGAN_OPTIONS_INIT {}
};

using Labels = std::vector<std::int64_t>;

// A sampler is thread-safe and move-only.
class Sampler {
  public:
    explicit Sampler(const std::string& path, const Options& options = {})
        : Sampler(OpenTag{}, [&](cgan_sampler** handle) { return cgan_open(path.c_str(), &options, handle); }) {}

    static Sampler from_memory(const void* model, std::size_t bytes, const Options& options = {}) {
        return {OpenTag{}, [&](cgan_sampler** handle) { return cgan_open_memory(model, bytes, &options, handle); }};
    }

    const cgan_info& info() const noexcept { return info_; }

    std::vector<std::string> classes() const {
        std::vector<std::string> names;
        for (std::int64_t label = 0; label < info_.classes; ++label) {
            const char* name = nullptr;
            throw_on_error(cgan_class_name(get(), label, &name));
            names.emplace_back(name);
        }
        return names;
    }

    std::int64_t label(const std::string& name) const {
        std::int64_t result = 0;
        throw_on_error(cgan_label(get(), name.c_str(), &result));
        return result;
    }

    // Returns one image per label, contiguously. `Pixel` must be float for a model exported with float32 output.
    template <class Pixel = std::uint8_t>
    std::vector<Pixel> sample(const Labels& labels, std::uint64_t seed, std::uint64_t start = 0,
                              double truncation = CGAN_MODEL_TRUNCATION) const {
        auto images = allocate_images<Pixel>(labels.size());
        throw_on_error(cgan_sample(get(), labels.data(), labels.size(), seed, start, truncation, images.data(),
                                   images.size() * sizeof(Pixel)));
        return images;
    }

    template <class Pixel = std::uint8_t>
    std::vector<Pixel> sample_noise(const Labels& labels, const std::vector<float>& z) const {
        auto images = allocate_images<Pixel>(labels.size());
        throw_on_error(cgan_sample_noise(get(), labels.data(), labels.size(), z.data(), z.size(), images.data(),
                                         images.size() * sizeof(Pixel)));
        return images;
    }

    // For a model without classes. `inputs` holds one input per image, contiguously: float for vectors, else uint8_t.
    template <class Pixel = std::uint8_t, class Value>
    std::vector<Pixel> sample_inputs(std::int32_t condition, const std::vector<Value>& inputs, std::uint64_t seed,
                                     std::uint64_t start = 0, double truncation = CGAN_MODEL_TRUNCATION) const {
        static_assert(std::is_same_v<Value, std::uint8_t> || std::is_same_v<Value, float>);
        if ((condition == CGAN_VECTOR) != std::is_same_v<Value, float>)
            throw Error(CGAN_BAD_ARGUMENT, "inputs must be float for vectors, and uint8_t for images and masks.");
        const std::size_t bytes = inputs.size() * sizeof(Value), count = bytes / info_.input_bytes;
        auto images = allocate_images<Pixel>(count);
        throw_on_error(cgan_sample_inputs(get(), condition, inputs.data(), bytes, count, seed, start, truncation,
                                          images.data(), images.size() * sizeof(Pixel)));
        return images;
    }

    // Returns the handle for the C functions, which write to the caller's buffers.
    cgan_sampler* get() const noexcept { return handle_.get(); }

  private:
    struct OpenTag {};

    template <class Open>
    Sampler(OpenTag, Open open) {
        cgan_sampler* handle = nullptr;
        throw_on_error(open(&handle));
        handle_.reset(handle);
        throw_on_error(cgan_get_info(handle, &info_));
    }

    static void throw_on_error(cgan_status status) {
        if (status != CGAN_OK) throw Error(status, cgan_last_error());
    }

    template <class Pixel>
    std::vector<Pixel> allocate_images(std::size_t count) const {
        static_assert(std::is_same_v<Pixel, std::uint8_t> || std::is_same_v<Pixel, float>);
        const bool has_float_output = info_.format == CGAN_FLOAT32_CHW;
        if (has_float_output != std::is_same_v<Pixel, float>)
            throw Error(CGAN_BAD_ARGUMENT,
                        std::string("Pixel must be ") + (has_float_output ? "float" : "uint8_t") + " for this model.");
        return std::vector<Pixel>(count * (info_.image_bytes / sizeof(Pixel)));
    }

    std::unique_ptr<cgan_sampler, void (*)(cgan_sampler*)> handle_{nullptr, cgan_close};
    cgan_info info_ = CGAN_INFO_INIT;
};

}  // namespace cgan
