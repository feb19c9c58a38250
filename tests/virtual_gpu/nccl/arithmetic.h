#pragma once

#include <cstddef>
#include <vector>

namespace virtual_gpu {

// `type` is an ncclDataType_t. The size of an unknown one is zero.
size_t sizeOfType(int type);
bool isFloatingPoint(int type);

// `output` may be one of the `parts`.
void reduce(int type, int op, const std::vector<const char*>& parts, char* output, size_t count);

void multiply(int type, const char* input, const char* factor, char* output, size_t count);

}  // namespace virtual_gpu
