#include "condition.hpp"

#include "status_error.hpp"

namespace cgan::detail {

void Condition::validate(std::int32_t input_type, const void* inputs, std::size_t inputs_bytes,
                         std::size_t count) const {
    constexpr const char* kTypeNames[] = {"labels (CGAN_LABEL)", "input images (CGAN_INPUT_IMAGE)", "masks (CGAN_MASK)",
                                          "vectors (CGAN_VECTOR)"};
    if (input_type != type) throw_error(CGAN_BAD_ARGUMENT, "This model takes only ", kTypeNames[type], ".");
    if (inputs_bytes % bytes || inputs_bytes / bytes != count)
        throw_error(CGAN_BAD_ARGUMENT, "inputs has ", inputs_bytes, " bytes, expected ", count, " inputs of ", bytes,
                    " bytes.");
    if (count && !inputs) throw_error(CGAN_BAD_ARGUMENT, type == CGAN_LABEL ? "labels" : "inputs", " is NULL.");
    const std::size_t alignment = type == CGAN_LABEL ? alignof(std::int64_t) : type == CGAN_VECTOR ? alignof(float) : 1;
    if (reinterpret_cast<std::uintptr_t>(inputs) % alignment)
        throw_error(CGAN_BAD_ARGUMENT, "inputs is not aligned to ", alignment, " bytes.");

    if (type == CGAN_LABEL) {
        for (std::size_t i = 0; i < count; ++i)
            if (const auto label = static_cast<const std::int64_t*>(inputs)[i]; std::uint64_t(label) >= class_count)
                throw_error(CGAN_BAD_ARGUMENT, "Label ", label, " is out of range: this model's labels are 0 to ",
                            class_count - 1, ".");
    } else if (type == CGAN_MASK) {
        for (std::size_t i = 0; i < inputs_bytes; ++i)
            if (const int value = static_cast<const std::uint8_t*>(inputs)[i]; !mask_values[value])
                throw_error(CGAN_BAD_ARGUMENT, "mask ", i / bytes, " contains ", value,
                            ", which is not one of this model's mask values.");
    } else if (type == CGAN_VECTOR) {
        for (std::size_t i = 0; i < count * minimum.size(); ++i) {
            const float value = static_cast<const float*>(inputs)[i];
            if (const std::size_t column = i % minimum.size(); !(value >= minimum[column] && value <= maximum[column]))
                throw_error(CGAN_BAD_ARGUMENT, "vector ", i / minimum.size(), " contains ", value, " in column ",
                            column, ", far outside that column's range in the training data.");
        }
    }
}

}  // namespace cgan::detail
