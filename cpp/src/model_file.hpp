// A model file's verified contents and parsed metadata. docs/model-file.md defines the format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "condition.hpp"
#include "noise.hpp"

namespace cgan::detail {

// The expected output for the reference inputs. Image i has the condition `patterns[i]`, tiled to the condition's size,
// and `pixels[i]` holds every `stride`-th value of that image in grey levels.
struct ReferencePixels {
    std::vector<std::vector<double>> patterns, pixels;
    std::size_t stride = 1;
};

struct ModelFile {
    // `name` identifies the model in error messages.
    ModelFile(std::string name, std::string content);
    static ModelFile from_path(const std::string& path);
    static ModelFile from_memory(std::string_view content);

    std::size_t get_values_per_image() const { return image_bytes / (has_float_output ? sizeof(float) : 1); }
    // Returns std::nullopt if the file stores none, and throws if the entry is invalid.
    std::optional<ReferencePixels> parse_reference_pixels() const;

    std::string name, content, sha256, target, precision;
    std::vector<std::string> classes;
    std::vector<std::int64_t> shape;  // Of one image, in the output's layout.
    Condition condition;
    bool has_float_output = false;
    Distribution distribution = Distribution::normal;
    double truncation = 0;  // The default truncation. Infinity means no truncation.
    std::size_t z_dim = 0, image_bytes = 0, working_bytes = 0, weight_bytes = 0;
};

}  // namespace cgan::detail
