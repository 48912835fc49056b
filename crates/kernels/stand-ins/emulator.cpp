#include "emulator.h"

#include <immintrin.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

// Saves the registers that the System V ABI preserves, and resumes another stack. swapcontext would make a
// system call each time.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
    .pushsection .text
    .globl switch_stack
    .hidden switch_stack
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace emulator {

Place place;
Clock clock;

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024, SAVED_REGISTERS = 6;
// No power of two, or the tops of all stacks would share a few cache sets.
constexpr size_t STACK_BYTES = (64 << 10) + 320;

enum class Stop { Barrier, Shuffle, Product, Exit };

struct Fiber {
    void* stack_pointer;
    Stop stop;
    int line;
    unsigned value, distance;
    Fragments* fragments;
    bool has_awaited;
};

alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
Fiber fibers[MOST_THREADS];
void* scheduler;
const std::function<void()>* kernel;
std::string first_fault;

Fiber& running() {
    return fibers[place.thread.x];
}

void stop_at(Stop stop, int line) {
    Fiber& fiber = running();
    fiber.stop = stop;
    fiber.line = line;
    switch_stack(&fiber.stack_pointer, scheduler);
}

void start() {
    running().has_awaited = false;
    (*kernel)();
    // The next kernel awaits only this one, and relies on it to have awaited the others.
    if (!has_awaited()) fault("an exit without awaiting earlier kernels");
    stop_at(Stop::Exit, 0);
}

size_t in_order(size_t index, size_t count) {
    static const bool is_reversed = std::getenv("STAND_IN_REVERSE");
    return is_reversed ? count - 1 - index : index;
}

bool all_agree(const Fiber* group, unsigned count) {
    return std::all_of(group, group + count,
                       [&](const Fiber& fiber) { return fiber.stop == group->stop && fiber.line == group->line; });
}

void shuffle(Fiber* lanes) {
    unsigned values[WARP];
    for (unsigned lane = 0; lane < WARP; lane++) values[lane] = lanes[lane].value;
    for (unsigned lane = 0; lane < WARP; lane++) lanes[lane].value = values[lane ^ lanes[lane].distance];
}

// The fragments of mma.m16n8k16, as NVIDIA's CUTLASS describes them.
void multiply(Fiber* lanes) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (unsigned lane = 0; lane < WARP; lane++) {
        const Fragments& own = *lanes[lane].fragments;
        const unsigned group = lane / 4, pair = lane % 4 * 2;
        for (unsigned i = 0; i < 8; i++) a[group + (i & 2) * 4][pair + (i & 1) + (i & 4) * 2] = _cvtsh_ss(own.a[i]);
        for (unsigned i = 0; i < 4; i++) b[pair + (i & 1) + (i & 2) * 4][group] = _cvtsh_ss(own.b[i]);
    }
    for (unsigned m = 0; m < 16; m++)
        for (unsigned k = 0; k < 16; k++)
            for (unsigned n = 0; n < 8; n++) product[m][n] += a[m][k] * b[k][n];
    for (unsigned lane = 0; lane < WARP; lane++)
        for (unsigned i = 0; i < 4; i++)
            lanes[lane].fragments->sums[i] += product[lane / 4 + (i & 2) * 4][lane % 4 * 2 + (i & 1)];
}

// Runs a warp to its next barrier or its end.
void run_warp(unsigned first, unsigned count) {
    for (Fiber* lanes = fibers + first;;) {
        for (unsigned index = 0; index < count; index++) {
            place.thread = {first + unsigned(in_order(index, count)), 0, 0};
            switch_stack(&scheduler, running().stack_pointer);
            if (!first_fault.empty()) return;
        }
        const bool is_collective = lanes->stop == Stop::Shuffle || lanes->stop == Stop::Product;
        if (!all_agree(lanes, count) || (is_collective && count < WARP)) {
            first_fault = "a warp diverges at a shuffle, a product or a barrier";
            return;
        }
        if (!is_collective) return;
        lanes->stop == Stop::Shuffle ? shuffle(lanes) : multiply(lanes);
    }
}

void run_block(unsigned threads) {
    for (unsigned thread = 0; thread < threads; thread++) {
        // Returning into `start` leaves the stack aligned as a call would.
        void** entry = reinterpret_cast<void**>(stacks[thread] + STACK_BYTES) - 2;
        *entry = reinterpret_cast<void*>(start);
        fibers[thread].stack_pointer = entry - SAVED_REGISTERS;
    }
    const unsigned warps = (threads + WARP - 1) / WARP;
    clock.block = clock.now + 1;
    do {
        clock.now++;
        for (unsigned index = 0; index < warps && first_fault.empty(); index++) {
            const unsigned first = in_order(index, warps) * WARP;
            run_warp(first, std::min(WARP, threads - first));
        }
        if (first_fault.empty() && !all_agree(fibers, threads)) first_fault = "a block diverges at a barrier";
    } while (first_fault.empty() && fibers->stop == Stop::Barrier);
}

std::map<std::string, Kernel>& kernels() {
    static std::map<std::string, Kernel> by_name;
    return by_name;
}

}  // namespace

void add_kernel(const char* name, void (*function)(), Caller caller, const size_t* sizes, size_t parameters) {
    kernels().emplace(name, Kernel{function, caller, {sizes, sizes + parameters}});
}

const Kernel* find_kernel(const std::string& name) {
    const auto found = kernels().find(name);
    return found == kernels().end() ? nullptr : &found->second;
}

std::function<void()> Kernel::bind(void** arguments) const {
    std::vector<Argument> copies(parameter_sizes.size());
    for (size_t at = 0; at < copies.size(); at++) std::memcpy(&copies[at], arguments[at], parameter_sizes[at]);
    return [this, copies] { caller(function, copies.data()); };
}

std::string run(const std::function<void()>& call, Dim grid, unsigned threads, size_t blocks) {
    kernel = &call;
    first_fault.clear();
    place.grid_size = grid;
    place.block_size = {threads, 1, 1};
    clock.launch = clock.now + 1;
    for (size_t index = 0; index < blocks && first_fault.empty(); index++) {
        const size_t block = in_order(index, blocks);
        place.block = {unsigned(block % grid.x), unsigned(block / grid.x % grid.y), unsigned(block / grid.x / grid.y)};
        run_block(threads);
    }
    return first_fault;
}

void await_earlier_kernels() {
    running().has_awaited = true;
}

bool has_awaited() {
    return running().has_awaited;
}

void barrier(int line) {
    stop_at(Stop::Barrier, line);
}

unsigned shuffle_xor(unsigned mask, unsigned value, unsigned distance, int line) {
    if (mask != ~0u || distance >= WARP) fault("only shuffles of a whole warp are emulated");
    running().value = value;
    running().distance = distance;
    stop_at(Stop::Shuffle, line);
    return running().value;
}

void multiply_add(Fragments& fragments, int line) {
    running().fragments = &fragments;
    stop_at(Stop::Product, line);
}

void fault(const std::string& what) {
    first_fault = what + ", in thread " + std::to_string(place.thread.x) + " of block " +
                  std::to_string(place.block.x) + ", " + std::to_string(place.block.y);
    stop_at(Stop::Exit, 0);
    std::abort();
}

bool is_local(const char* address, size_t size) {
    const char* stack = stacks[place.thread.x];
    return address >= stack && address + size <= stack + STACK_BYTES;
}

}  // namespace emulator
