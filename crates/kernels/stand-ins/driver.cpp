// A test-only libcuda.so with the calls that the engine makes, and the least that NVIDIA promises of each.
// It is compiled against NVIDIA's cuda.h, which checks the signatures and adds the _v2 suffixes.
#include "driver.h"

#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "device_memory.h"
#include "emulator.h"

using driver::enqueue, driver::enter, driver::require, driver::Work;

struct CUctx_st {
    int holders;
};

struct CUstream_st {
    std::vector<Work> pending;
    CUgraph capture;
    // A card makes a fault stick to the context. Here it sticks to the stream, so that tests can share a process.
    std::string fault;
};

struct CUgraph_st {
    std::vector<Work> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUfunc_st {
    std::string name;
    const emulator::Kernel* kernel;
};

struct CUmod_st {
    std::map<std::string, CUfunc_st> functions;
};

namespace {

std::mutex mutex;
bool is_initialized;
CUctx_st primary;
std::set<CUstream> streams;
std::set<CUfunction> functions;
thread_local CUcontext current;
thread_local bool thread_is_capturing;
thread_local std::string last_fault;

long setting(const char* name, long otherwise) {
    const char* text = std::getenv(name);
    return text ? std::atol(text) : otherwise;
}

size_t total_bytes() {
    return setting("STAND_IN_MEMORY_MIB", 4096) << 20;
}

int capability() {
    return setting("STAND_IN_CAPABILITY", 90);
}

void require_device(CUdevice device) {
    require(is_initialized && device == 0, "a device is used only after cuInit");
}

CUstream_st& live(CUstream stream) {
    require(streams.count(stream), "a stream must be live, and the engine uses no default stream");
    return *stream;
}

// For calls that a capture forbids, or that would freeze a host address or an allocation into the graph.
CUstream_st& uncaptured(CUstream stream) {
    require(!live(stream).capture && !thread_is_capturing, "only kernels and products may be captured");
    return *stream;
}

CUresult status(const CUstream_st& stream) {
    last_fault = stream.fault;
    return stream.fault.empty() ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

CUresult drain(CUstream_st& stream) {
    for (const Work& work : std::exchange(stream.pending, {})) {
        if (stream.fault.empty()) stream.fault = work();
    }
    return status(stream);
}

void require_held(CUdeviceptr address, size_t bytes) {
    require(bytes > 0 && device_memory::holds(address, bytes), "a copy or fill lies within one allocation");
}

// STAND_IN_LOG names a file that gets a line for each copy and launch.
void log(const char* event, size_t amount) {
    static FILE* const file = std::getenv("STAND_IN_LOG") ? std::fopen(std::getenv("STAND_IN_LOG"), "a") : nullptr;
    if (!file) return;
    std::fprintf(file, "%s %zu\n", event, amount);
    std::fflush(file);
}

}  // namespace

void driver::require(bool condition, const char* rule) {
    if (condition) return;
    std::fprintf(stderr, "CUDA stand-in: a call breaks the rule that %s\n", rule);
    std::abort();
}

std::unique_lock<std::mutex> driver::enter() {
    std::unique_lock lock(mutex);
    require(current && current->holders > 0, "the calling thread has a current context");
    return lock;
}

void driver::enqueue(CUstream stream, Work work) {
    (live(stream).capture ? stream->capture->nodes : stream->pending).push_back(std::move(work));
}

bool driver::is_capturing(CUstream stream) {
    return live(stream).capture;
}

bool driver::is_broken(const std::string& operation) {
    const char* broken = std::getenv("STAND_IN_BREAK");
    return broken && operation == broken;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = error == CUDA_ERROR_LAUNCH_FAILED ? last_fault.c_str() : nullptr;
    return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
    const std::lock_guard lock(mutex);
    require(flags == 0, "cuInit takes no flags");
    is_initialized = setting("CUDA_VISIBLE_DEVICES", 0) == 0;
    return is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) {
    *version = setting("STAND_IN_DRIVER_VERSION", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    require_device(*device = ordinal);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice device) {
    require_device(device);
    std::snprintf(name, len, "a stand-in");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    require_device(device);
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability() / 10; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability() % 10; break;
        // So few that small batches take both of attention's paths.
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 1; break;
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = 1; break;
        default: require(false, "only known attributes are asked for");
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    const std::lock_guard lock(mutex);
    require_device(device);
    primary.holders++;
    *context = &primary;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    const std::lock_guard lock(mutex);
    require_device(device);
    require(primary.holders-- > 0, "a context is released no more often than it is retained");
    require(primary.holders > 0 || device_memory::bytes_in_use() == 0, "no memory outlives its context");
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = current;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    const auto lock = enter();
    streams.insert(*stream = new CUstream_st());
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    const auto lock = enter();
    return drain(uncaptured(stream));
}

CUresult cuStreamDestroy(CUstream stream) {
    const auto lock = enter();
    drain(uncaptured(stream));
    streams.erase(stream);
    delete stream;
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    const auto lock = enter();
    *total = total_bytes();
    *free = *total - device_memory::bytes_in_use();
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    const auto lock = enter();
    uncaptured(stream);
    require(bytes > 0, "an allocation is not empty");
    if (bytes > total_bytes() - device_memory::bytes_in_use()) return CUDA_ERROR_OUT_OF_MEMORY;
    log("allocate", bytes);
    *address = device_memory::allocate(bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    const auto lock = enter();
    // Earlier work may still use the memory. Its faults are reported by the next wait.
    drain(uncaptured(stream));
    require(device_memory::release(address), "only a live allocation is freed");
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
    const auto lock = enter();
    uncaptured(stream);
    require_held(address, bytes);
    enqueue(stream, [=] { return std::memset(reinterpret_cast<void*>(address), value, bytes), ""; });
    return CUDA_SUCCESS;
}

// Pageable memory is staged before the call returns.
CUresult cuMemcpyHtoDAsync(CUdeviceptr address, const void* source, size_t bytes, CUstream stream) {
    const auto lock = enter();
    uncaptured(stream);
    require_held(address, bytes);
    log("to-device", bytes);
    enqueue(stream, [=, staged = std::string(static_cast<const char*>(source), bytes)] {
        return staged.copy(reinterpret_cast<char*>(address), bytes), "";
    });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* destination, CUdeviceptr address, size_t bytes, CUstream stream) {
    const auto lock = enter();
    uncaptured(stream);
    require_held(address, bytes);
    log("to-host", bytes);
    enqueue(stream, [=] { return std::memcpy(destination, reinterpret_cast<void*>(address), bytes), ""; });
    return CUDA_SUCCESS;
}

// The image must be real machine code for this card. Its kernels are then run from their source's twin.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    const auto lock = enter();
    const char* bytes = static_cast<const char*>(image);
    const auto& header = *static_cast<const Elf64_Ehdr*>(image);
    if (std::memcmp(bytes, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
    // CUDA 13 moved the architecture up by a byte.
    const unsigned shift = header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
    if (int(header.e_flags >> shift & 0xff) != capability()) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    const auto* sections = reinterpret_cast<const Elf64_Shdr*>(bytes + header.e_shoff);
    const std::string prefix = ".text.";
    *module = new CUmod_st();
    for (unsigned index = 0; index < header.e_shnum; index++) {
        const std::string section = bytes + sections[header.e_shstrndx].sh_offset + sections[index].sh_name;
        if (!section.starts_with(prefix)) continue;
        const std::string name = section.substr(prefix.size());
        functions.insert(&((*module)->functions[name] = {name, emulator::find_kernel(name)}));
    }
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    const auto lock = enter();
    if (!module->functions.count(name)) return CUDA_ERROR_NOT_FOUND;
    *function = &module->functions[name];
    require((*function)->kernel, "kernels.cpp lists every kernel and head size that a test uses");
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    const auto lock = enter();
    for (auto& [name, function] : module->functions) functions.erase(&function);
    delete module;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
    const auto lock = enter();
    const auto [grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, attributes, count] = *config;
    const bool overlaps = count == 1 && attributes->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    require(count == 0 || (overlaps && capability() >= 90), "a launch asks only for overlap, and only from sm_90 on");
    require(functions.count(function), "a kernel's module is loaded");
    require(grid_x - 1 < 0x7fffffff && grid_y - 1 < 0xffff && grid_z - 1 < 0xffff, "a grid is within its limits");
    require(block_x - 1 < 1024 && block_y == 1 && block_z == 1, "a block is a row of 1 to 1024 threads");
    require(shared_bytes == 0 && arguments && !extra, "shared memory is static, and arguments come as an array");
    log("launch", 1);
    const size_t blocks = size_t(grid_x) * grid_y * grid_z - driver::is_broken(function->name);
    enqueue(stream, [=, call = function->kernel->bind(arguments)] {
        require(functions.count(function), "a module stays loaded while its kernels may run");
        const std::string fault = emulator::run(call, {grid_x, grid_y, grid_z}, block_x, blocks);
        return fault.empty() ? fault : function->name + ": " + fault;
    });
    return status(*stream);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    const auto lock = enter();
    require(mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, "a capture does not restrict other threads");
    uncaptured(stream).capture = new CUgraph_st();
    thread_is_capturing = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    const auto lock = enter();
    require(live(stream).capture && thread_is_capturing, "the thread that began a capture ends it");
    *graph = std::exchange(stream->capture, nullptr);
    thread_is_capturing = false;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long flags) {
    const auto lock = enter();
    require(flags == 0, "a graph needs no flags");
    *executable = new CUgraphExec_st{*graph};
    if (driver::is_broken("graph")) (*executable)->nodes.erase((*executable)->nodes.begin());
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    const auto lock = enter();
    uncaptured(stream);
    log("replay", 1);
    for (const Work& node : executable->nodes) enqueue(stream, node);
    return status(*stream);
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    const auto lock = enter();
    delete executable;
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    const auto lock = enter();
    delete graph;
    return CUDA_SUCCESS;
}
