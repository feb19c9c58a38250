#pragma once

// Runs torch's CPU kernels in place of its CUDA kernels.

#include <ATen/core/dispatch/Dispatcher.h>

namespace virtual_gpu {

// Allocates the operator's outputs, and puts its CPU kernel on the current stream.
void launchOnStream(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Copies the arguments to the host, which waits for the stream, and runs the CPU kernel at once.
void runOnHost(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace virtual_gpu
