// SHA-256 (FIPS 180-4). It is implemented here so that libcgan's only runtime dependency is ONNX Runtime.
#pragma once

#include <string>
#include <string_view>

namespace cgan::detail {

std::string compute_sha256_hex(std::string_view bytes);

}
