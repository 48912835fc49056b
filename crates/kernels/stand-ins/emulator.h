// Runs a kernel on the CPU, each CUDA thread as a fiber.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace emulator {

struct Dim {
    unsigned x, y, z;
};

// Where the running thread is.
struct Place {
    Dim thread, block, block_size, grid_size;
};
extern Place place;

// One lane's part of a tensor-core product.
struct Fragments {
    unsigned short a[8], b[4];
    float sums[4];
};

using Argument = unsigned long long;
using Caller = void (*)(void (*function)(), const Argument* arguments);

struct Kernel {
    void (*function)();
    Caller caller;
    std::vector<size_t> parameter_sizes;

    // Copies the arguments, as a launch does, and returns the call.
    std::function<void()> bind(void** arguments) const;
};

void add_kernel(const char* name, void (*function)(), Caller caller, const size_t* sizes, size_t parameters);
// Null if `kernels.cpp` has no such kernel.
const Kernel* find_kernel(const std::string& name);

// Runs the first `blocks` blocks of a one-dimensional block size. Returns the first fault, or nothing.
std::string run(const std::function<void()>& call, Dim grid, unsigned threads, size_t blocks);

// For the running thread. `line` tells one call site from another.
void barrier(int line);
void await_earlier_kernels();
bool has_awaited();
unsigned shuffle_xor(unsigned mask, unsigned value, unsigned distance, int line);
void multiply_add(Fragments& fragments, int line);
[[noreturn]] void fault(const std::string& what);
// Whether the bytes lie in the running thread's stack.
bool is_local(const char* address, size_t size);

// Threads of a block are ordered only if a barrier lies between them, and blocks of a launch never are. So
// time advances at each launch, block and barrier.
struct Clock {
    unsigned launch, block, now;
};
extern Clock clock;

}  // namespace emulator
