// Checks a GPU against the reference pixels in the model file. docs/model-file.md defines them.
#pragma once

#include "executor.hpp"

namespace cgan::detail {

// Runs the reference inputs at each GPU batch size of `executor`, and throws if an image exceeds the error tolerance.
void verify_gpu(const Runtime& runtime, const ModelFile& model, Executor& executor);

}  // namespace cgan::detail
