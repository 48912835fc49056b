// The stand-in card's memory. Addresses are host addresses, so that kernels use them as they are.
#pragma once

#include <cstddef>
#include <cstdint>

namespace device_memory {

// Filled with bits that are NaN as a float or a half, and far out of range as an index.
uintptr_t allocate(size_t bytes);
// False unless `address` is the start of a live allocation.
bool release(uintptr_t address);
// Whether the bytes lie within one live allocation.
bool holds(uintptr_t address, size_t bytes);
size_t bytes_in_use();

}  // namespace device_memory
