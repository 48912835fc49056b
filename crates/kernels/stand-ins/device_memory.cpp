// Also checks every load and store of a kernel. `kernels.cpp` is compiled with the sanitizers' hooks but
// linked with these functions in place of their libraries.
#include "device_memory.h"

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "emulator.h"

// The linker gathers all __shared__ variables between these.
extern char __start_shared_memory[], __stop_shared_memory[];

namespace {

using emulator::fault;

// Each allocation has a slot of addresses to itself, so that an overrun never lands in another.
constexpr size_t SLOT_BYTES = size_t(1) << 33, SLOTS = 2048;
// An allocation starts this far into its slot: as aligned as the driver promises, and no more.
constexpr size_t ALIGNMENT = 256;
// The smallest value that a kernel touches is a half.
constexpr size_t GRAIN = 2;
constexpr unsigned short SEVERAL_THREADS = 0xffff;

struct Access {
    unsigned time;
    unsigned short thread;
};

// The last write to a grain, and its reads since the last barrier.
struct History {
    Access write, read;
    unsigned first_read_of_launch;
    // The block in which a copy to it is under way.
    unsigned copying_block;
};

struct Allocation {
    size_t bytes;
    History* histories;
    bool is_result;
};

char* map(void* address, size_t bytes, int protection) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    void* mapped = mmap(address, bytes, protection, flags, -1, 0);
    if (mapped == MAP_FAILED) {
        std::perror("CUDA stand-in: mmap");
        std::abort();
    }
    return static_cast<char*>(mapped);
}

size_t history_bytes(size_t bytes) {
    return (bytes / GRAIN + 1) * sizeof(History);
}

History* new_histories(size_t bytes) {
    return reinterpret_cast<History*>(map(nullptr, history_bytes(bytes), PROT_READ | PROT_WRITE));
}

char* const slots = map(nullptr, SLOTS * SLOT_BYTES, PROT_NONE);
const size_t shared_bytes = __stop_shared_memory - __start_shared_memory;
History* const shared_histories = new_histories(shared_bytes);
Allocation allocations[SLOTS];
size_t next_slot, in_use;
constexpr size_t COPY_BYTES = 16;
// By thread, where its unfinished copies go.
std::vector<char*> copies[1024];

// The allocation that holds the bytes, or null.
Allocation* find(uintptr_t address, size_t bytes, size_t& offset) {
    const size_t distance = address - uintptr_t(slots) - ALIGNMENT, slot = distance / SLOT_BYTES;
    offset = distance % SLOT_BYTES;
    const bool is_held = slot < SLOTS && allocations[slot].bytes > 0 && offset + bytes <= allocations[slot].bytes;
    return is_held ? &allocations[slot] : nullptr;
}

void note(History* histories, size_t bytes, bool is_write, bool is_shared) {
    const emulator::Clock clock = emulator::clock;
    const Access now = {clock.now, static_cast<unsigned short>(emulator::place.thread.x)};
    const auto in_other_thread = [&](Access past) { return past.time == now.time && past.thread != now.thread; };
    const auto in_other_block = [&](unsigned time) { return !is_shared && time >= clock.launch && time < clock.block; };
    for (History* past = histories; past < histories + bytes / GRAIN; past++) {
        if (past->copying_block == clock.block) fault("an access to an unfinished copy");
        if (in_other_thread(past->write) || in_other_block(past->write.time)) fault("a race with a write");
        if (is_write) {
            if (in_other_thread(past->read) || in_other_block(past->first_read_of_launch)) fault("a race with a read");
            past->write = now;
        } else {
            if (is_shared && past->write.time < clock.block) fault("a read of shared memory that was never written");
            past->read = {now.time, in_other_thread(past->read) ? SEVERAL_THREADS : now.thread};
            if (past->first_read_of_launch < clock.launch) past->first_read_of_launch = now.time;
        }
    }
}

void check(const char* address, size_t bytes, bool is_write) {
    const size_t in_place = address - reinterpret_cast<const char*>(&emulator::place);
    if (in_place < sizeof emulator::place || emulator::is_local(address, bytes)) return;
    size_t offset = address - __start_shared_memory;
    if (offset < shared_bytes) return note(shared_histories + offset / GRAIN, bytes, is_write, true);
    Allocation* allocation = find(uintptr_t(address), bytes, offset);
    if (!allocation) fault(is_write ? "a write outside every allocation" : "a read outside every allocation");
    allocation->is_result |= is_write;
    if (allocation->is_result && !emulator::has_awaited()) fault("an access before awaiting earlier kernels");
    note(allocation->histories + offset / GRAIN, bytes, is_write, false);
}

void mark_copy(const char* shared, unsigned block) {
    History* histories = shared_histories + (shared - __start_shared_memory) / GRAIN;
    for (size_t at = 0; at < COPY_BYTES / GRAIN; at++) histories[at].copying_block = block;
}

}  // namespace

uintptr_t device_memory::allocate(size_t bytes) {
    // Slots are taken in turns, so that a stale address stays invalid for long.
    while (allocations[next_slot % SLOTS].bytes > 0) next_slot++;
    const size_t slot = next_slot++ % SLOTS;
    char* start = map(slots + slot * SLOT_BYTES, ALIGNMENT + bytes, PROT_READ | PROT_WRITE) + ALIGNMENT;
    std::memset(start, 0xff, bytes);
    allocations[slot] = {bytes, new_histories(bytes), false};
    in_use += bytes;
    return uintptr_t(start);
}

bool device_memory::release(uintptr_t address) {
    size_t offset;
    Allocation* allocation = find(address, 1, offset);
    if (!allocation || offset != 0) return false;
    map(reinterpret_cast<char*>(address) - ALIGNMENT, ALIGNMENT + allocation->bytes, PROT_NONE);
    munmap(allocation->histories, history_bytes(allocation->bytes));
    in_use -= allocation->bytes;
    *allocation = {};
    return true;
}

bool device_memory::holds(uintptr_t address, size_t bytes) {
    size_t offset;
    return find(address, bytes, offset);
}

size_t device_memory::bytes_in_use() {
    return in_use;
}

void device_memory::mark_as_result(uintptr_t address) {
    size_t offset;
    find(address, 1, offset)->is_result = true;
}

void device_memory::start_copy(void* shared, const void* global) {
    char* target = static_cast<char*>(shared);
    if (size_t(target - __start_shared_memory) >= shared_bytes) fault("a copy to outside shared memory");
    if ((uintptr_t(shared) | uintptr_t(global)) % COPY_BYTES) fault("a misaligned copy");
    check(static_cast<const char*>(global), COPY_BYTES, false);
    check(target, COPY_BYTES, true);
    std::memcpy(shared, global, COPY_BYTES);
    mark_copy(target, emulator::clock.block);
    copies[emulator::place.thread.x].push_back(target);
}

void device_memory::await_copies() {
    std::vector<char*>& own = copies[emulator::place.thread.x];
    for (char* target : own) {
        // A faulty block may have left this entry behind.
        if (shared_histories[(target - __start_shared_memory) / GRAIN].copying_block != emulator::clock.block) continue;
        mark_copy(target, 0);
        // The write may land as late as now.
        check(target, COPY_BYTES, true);
    }
    own.clear();
}

#define HOOKS(bytes)                                                                 \
    void __tsan_read##bytes(const char* address) { check(address, bytes, false); } \
    void __tsan_write##bytes(const char* address) { check(address, bytes, true); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(const char* address, size_t bytes) { check(address, bytes, false); }
void __tsan_write_range(const char* address, size_t bytes) { check(address, bytes, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1(void*, void*) { fault("a misaligned access"); }
void __ubsan_handle_out_of_bounds(void*, void*) { fault("an index outside its array"); }
}
