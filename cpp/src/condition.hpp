// The model's input other than z: a label, an image, a segmentation mask or a vector.
#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <vector>

#include "cgan.h"

namespace cgan::detail {

struct Condition {
    // Throws unless `input_type` is this condition's type and `inputs` holds `count` conditions with valid values.
    void validate(std::int32_t input_type, const void* inputs, std::size_t inputs_bytes, std::size_t count) const;

    std::int32_t type = CGAN_LABEL;
    std::string name = "label";
    std::vector<std::int64_t> shape;           // Without the batch axis.
    std::size_t bytes = sizeof(std::int64_t);  // Per image.
    std::size_t class_count = 0;
    std::bitset<256> mask_values;          // The values that a mask may contain.
    std::vector<double> minimum, maximum;  // The accepted range of each column of a vector.
};

}  // namespace cgan::detail
