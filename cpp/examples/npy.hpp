// The subset of NumPy's .npy format that cgan-sample needs: version 1.0, C order, uint8 or float32.
#pragma once

#include <cgan.hpp>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

namespace npy {

inline const std::string kMagic("\x93NUMPY\x01\x00", 8);
constexpr std::size_t kPrefixBytes = 10;

// Returns the header dictionary up to the end of its shape. `row_shape` lists the axes after the first: ", 28, 28, 1".
inline std::string format_dictionary(bool is_float, const std::string& count, const std::string& row_shape) {
    return std::string("{'descr': '") + (is_float ? "<f4" : "|u1") + "', 'fortran_order': False, 'shape': (" + count +
           row_shape + ")";
}

inline std::string format_header(bool is_float, std::size_t count, const std::string& row_shape) {
    constexpr char kHeaderBytes = 0x76;
    std::string text =
        kMagic + kHeaderBytes + '\0' + format_dictionary(is_float, std::to_string(count), row_shape) + "}";
    text.resize(kPrefixBytes + kHeaderBytes - 1, ' ');
    return text + '\n';
}

// Returns the array at `path`, flattened. Throws unless its rows have `row_shape`, which is `row_bytes` bytes.
template <class Value>
std::vector<Value> read_array(const std::string& path, const std::string& row_shape, std::size_t row_bytes) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw cgan::Error(CGAN_BAD_ARGUMENT, "Cannot read " + path + ".");
    const std::string content{std::istreambuf_iterator<char>(file), {}};
    const bool is_float = std::is_same_v<Value, float>,
               has_magic = content.size() > kPrefixBytes && content.rfind(kMagic, 0) == 0;
    const std::size_t data_offset =
        has_magic ? kPrefixBytes + std::uint8_t(content[8]) + 256 * std::uint8_t(content[9]) : 0;
    const std::size_t data_bytes = content.size() - std::min(data_offset, content.size());
    const std::string expected = format_dictionary(is_float, std::to_string(data_bytes / row_bytes), row_shape);
    if (!has_magic || !data_bytes || data_bytes % row_bytes || content.compare(kPrefixBytes, expected.size(), expected))
        throw cgan::Error(CGAN_BAD_ARGUMENT, "This model takes " + std::string(is_float ? "float32" : "uint8") + " [N" +
                                                 row_shape + "], but " + path + " has a different dtype or shape.");
    std::vector<Value> values(data_bytes / sizeof(Value));
    std::memcpy(values.data(), content.data() + data_offset, data_bytes);
    return values;
}

}  // namespace npy
