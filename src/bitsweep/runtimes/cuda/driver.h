// The calls of NVIDIA's driver that a library makes, over emulated kernels and the host's memory.
#pragma once
#include <cstdlib>
#include <ctime>
#include <map>
#include <string>
#include <utility>

#include "threads.h"

namespace emulator {
// Binds a kernel to the values that its arguments have now.
using Kernel = std::function<std::function<void()>(void** arguments)>;
inline std::map<std::string, Kernel> kernels;

template <class... Arguments, size_t... kIndex>
Kernel binder(void (*function)(Arguments...), std::index_sequence<kIndex...>) {
  return [=](void** arguments) -> std::function<void()> {
    return [function, values = std::make_tuple(*static_cast<Arguments*>(arguments[kIndex])...)] {
      std::apply(function, values);
    };
  };
}

template <class... Arguments>
bool add_kernel(const char* name, void (*function)(Arguments...)) {
  return kernels.emplace(name, binder(function, std::index_sequence_for<Arguments...>{})).second;
}

struct Config { dim3 grid, block; unsigned shared_bytes; };
using Graph = std::vector<std::pair<Config, std::function<void()>>>;
inline Graph recording;
}  // namespace emulator

#define EXPORTED extern "C" __attribute__((visibility("default"))) int
#define NOTHING_TO_DO(name) EXPORTED name() { return 0; }
NOTHING_TO_DO(cuInit) NOTHING_TO_DO(cuDevicePrimaryCtxRetain) NOTHING_TO_DO(cuDevicePrimaryCtxRelease_v2)
NOTHING_TO_DO(cuCtxPushCurrent_v2) NOTHING_TO_DO(cuCtxPopCurrent_v2) NOTHING_TO_DO(cuFuncSetAttribute)
NOTHING_TO_DO(cuModuleLoadData) NOTHING_TO_DO(cuModuleUnload) NOTHING_TO_DO(cuStreamCreate)
NOTHING_TO_DO(cuStreamSynchronize) NOTHING_TO_DO(cuStreamBeginCapture_v2) NOTHING_TO_DO(cuGraphDestroy)

EXPORTED cuEventCreate(clock_t** event) { return *event = new clock_t, 0; }
EXPORTED cuEventDestroy_v2(clock_t* event) { return delete event, 0; }
EXPORTED cuEventRecord(clock_t* event) { return *event = clock(), 0; }
EXPORTED cuEventElapsedTime(float* ms, clock_t* start, clock_t* end) {
  return *ms = 1e3 * (*end - *start) / CLOCKS_PER_SEC, 0;
}

EXPORTED cuGetErrorString(int, const char** text) { return *text = emulator::fault, 0; }
EXPORTED cuMemFree_v2(void* memory) { return free(memory), 0; }
EXPORTED cuMemcpyAsync(void* to, const void* from, size_t bytes) { return memmove(to, from, bytes), 0; }
EXPORTED cuGraphExecDestroy(emulator::Graph* graph) { return delete graph, 0; }
EXPORTED cuGraphInstantiateWithFlags(void** ready, void* graph) { return *ready = graph, 0; }

EXPORTED cuMemAlloc_v2(void** memory, size_t bytes) {
  emulator::require(!posix_memalign(memory, 256, bytes), "out of memory");
  if (!emulator::fault) memset(*memory, emulator::kPoison, bytes);
  return bool(emulator::fault);
}

EXPORTED cuModuleGetFunction(emulator::Kernel** kernel, void*, const char* name) {
  return *kernel = &emulator::kernels.at(name), 0;
}

EXPORTED cuLaunchKernelEx(const emulator::Config* config, emulator::Kernel* kernel, void** arguments) {
  const dim3 grid = config->grid, block = config->block;
  emulator::require(block.x * block.y * block.z <= 1024 && grid.y < 65536 && grid.z < 65536 &&
                        config->shared_bytes <= emulator::kMostShared, "a launch that is too large");
  emulator::recording.emplace_back(*config, (*kernel)(arguments));
  return bool(emulator::fault);
}

EXPORTED cuStreamEndCapture(void*, emulator::Graph** graph) {
  return *graph = new emulator::Graph(std::exchange(emulator::recording, {})), 0;
}

EXPORTED cuGraphLaunch(const emulator::Graph* graph) {
  for (const auto& [config, kernel] : *graph) {
    gridDim = config.grid, blockDim = config.block;
    emulator::shared_bytes = config.shared_bytes, emulator::kernel = kernel;
    if (!emulator::fault) emulator::run_grid();
  }
  return bool(emulator::fault);
}
