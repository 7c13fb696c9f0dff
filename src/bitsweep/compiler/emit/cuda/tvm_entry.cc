// What the functions of a library's virtual machine call. They share one session.
#include <tvm/ffi/c_api.h>

#include <memory>
#include <mutex>

#include "program.h"

namespace {
std::mutex turn;
std::unique_ptr<Session> opened;

Session& session() {
  if (!opened) opened = std::make_unique<Session>(kProgram);
  return *opened;
}

const DLTensor& tensor(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFITensor) return *TVMFFITensorGetDLTensorPtr(value.v_obj);
  if (value.type_index == kTVMFFIDLTensorPtr) return *static_cast<const DLTensor*>(value.v_ptr);
  throw std::invalid_argument("an argument is no tensor");
}

void* data(const TVMFFIAny& value) { return static_cast<char*>(tensor(value).data) + tensor(value).byte_offset; }

size_t bytes(const TVMFFIAny& value) {
  const DLTensor& own = tensor(value);
  size_t total = (own.dtype.bits + 7) / 8;
  for (int axis = 0; axis < own.ndim; ++axis) total *= own.shape[axis];
  return total;
}

std::vector<int64_t> numbers(const TVMFFIAny& value) {
  std::vector<int64_t> all(bytes(value) / sizeof(int64_t));
  session().copy_now(all.data(), data(value), all.size() * sizeof(int64_t));
  return all;
}

// Takes the tokens and the first one's position.
void extend(const TVMFFIAny* arguments, void* logits, void* cache) {
  const std::vector<int64_t> tokens = numbers(arguments[0]);
  session().extend(tokens.data(), tokens.size(), numbers(arguments[1]).at(0), logits, cache);
}

void* in_memory(const TVMFFIAny* arguments) {
  const auto space = static_cast<Space>(arguments[0].v_int64);
  const size_t size = space == ARENA ? kProgram.arena_bytes : space == WEIGHTS ? kProgram.weights_bytes : 0;
  const uint64_t offset = arguments[1].v_int64;
  if (offset > size || bytes(arguments[2]) > size - offset) throw std::invalid_argument("that lies outside the session");
  return session().pointer({space, offset});
}
}  // namespace

#define ENTRY(name)                                                                                 \
  static void name(const TVMFFIAny* arguments, TVMFFIAny* result);                                  \
  extern "C" int __tvm_ffi_bitsweep_##name(void*, const TVMFFIAny* arguments, int, TVMFFIAny* result) { \
    try {                                                                                           \
      const std::lock_guard<std::mutex> lock(turn);                                                 \
      name(arguments, result);                                                                      \
      return 0;                                                                                     \
    } catch (const std::invalid_argument& error) {                                                  \
      TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());                                     \
    } catch (const std::exception& error) {                                                         \
      TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());                                   \
    }                                                                                               \
    return -1;                                                                                      \
  }                                                                                                 \
  static void name(const TVMFFIAny* arguments, TVMFFIAny* result)

ENTRY(run) {
  const size_t inputs = kProgram.main.inputs.size();
  std::vector<void*> buffers;
  for (size_t i = 0; i < inputs + kProgram.main.outputs.size(); ++i) buffers.push_back(data(arguments[i]));
  session().run(kProgram.main, buffers.data(), buffers.data() + inputs);
}

// A cache in the host's memory travels to the GPU and back.
ENTRY(extend_cache) {
  void* cache = data(arguments[2]);
  if (tensor(arguments[2]).device.device_type != kDLCPU) return extend(arguments, data(arguments[3]), cache);
  session().copy_now(session().own_cache(), cache, kProgram.cache_bytes);
  extend(arguments, data(arguments[3]), nullptr);
  session().copy_now(cache, session().own_cache(), kProgram.cache_bytes);
}

ENTRY(extend_own_cache) { extend(arguments, data(arguments[2]), nullptr); }

// The rest are for bitsweep's own checks and timing.
ENTRY(use_driver) {
  const std::string path(static_cast<const char*>(data(arguments[0])), bytes(arguments[0]));
  opened.reset();
  opened = std::make_unique<Session>(kProgram, path.c_str());
}

ENTRY(run_launches) {
  result->v_float64 = session().seconds(arguments[0].v_int64, arguments[1].v_int64, arguments[2].v_int64);
  result->type_index = kTVMFFIFloat;
}

ENTRY(read_memory) { session().copy_now(data(arguments[2]), in_memory(arguments), bytes(arguments[2])); }
ENTRY(write_memory) { session().copy_now(in_memory(arguments), data(arguments[2]), bytes(arguments[2])); }
