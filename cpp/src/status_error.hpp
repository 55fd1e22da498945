// The library's internal exception, which api.cpp converts to a cgan_status and an error message.
#pragma once

#include <sstream>
#include <stdexcept>

#include "cgan.h"

namespace cgan::detail {

struct StatusError : std::runtime_error {
    StatusError(cgan_status status, const std::string& message) : std::runtime_error(message), status(status) {}
    cgan_status status;
};

// Throws a StatusError whose message is the concatenation of `parts`.
template <class... Parts>
[[noreturn]] void throw_error(cgan_status status, const Parts&... parts) {
    std::ostringstream message;
    (message << ... << parts);
    throw StatusError(status, message.str());
}

}  // namespace cgan::detail
