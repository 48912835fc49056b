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
// Notes that work on the card writes to the allocation, which a kernel may then read only after awaiting.
void mark_as_result(uintptr_t address);

// For the running thread: 16 bytes from global to shared memory, which nobody may touch until it has awaited them.
void start_copy(void* shared, const void* global);
void await_copies();

}  // namespace device_memory
