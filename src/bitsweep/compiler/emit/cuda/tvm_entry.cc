// What the functions of a library's virtual machine call. They share one session on each GPU.
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <mutex>
#include <optional>

#include "program.h"

namespace {
std::mutex sessions_mutex;
std::optional<Driver> driver;
std::map<int, Session> sessions;

struct Call {
  const TVMFFIAny* arguments;
  int count;
  TVMFFIAny* result;
};

const DLTensor* as_tensor(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_obj);
  return value.type_index == kTVMFFIDLTensorPtr ? static_cast<const DLTensor*>(value.v_ptr) : nullptr;
}

const DLTensor& tensor(const TVMFFIAny& value) {
  if (!as_tensor(value)) throw std::invalid_argument("an argument is no tensor");
  return *as_tensor(value);
}

// On the GPU that holds the call's tensors, or else the current one, and on TVM's stream for it.
Session& session_for(const Call& call) {
  if (!driver) driver.emplace();
  std::optional<int> device;
  for (int i = 0; i < call.count; ++i) {
    const DLTensor* given = as_tensor(call.arguments[i]);
    if (!given || given->device.device_type != kDLCUDA) continue;
    if (device && *device != given->device.device_id) throw std::invalid_argument("the tensors are on different GPUs");
    device = given->device.device_id;
  }
  if (!device) device = driver->current_device();
  Session& session = sessions.try_emplace(*device, kProgram, *driver, *device).first->second;
  session.use_stream(TVMFFIEnvGetStream(kDLCUDA, *device));
  return session;
}

void* data(const TVMFFIAny& value) { return static_cast<char*>(tensor(value).data) + tensor(value).byte_offset; }

size_t bytes(const TVMFFIAny& value) {
  const DLTensor& given = tensor(value);
  size_t total = (given.dtype.bits + 7) / 8;
  for (int axis = 0; axis < given.ndim; ++axis) total *= given.shape[axis];
  return total;
}

std::vector<int64_t> numbers(Session& session, const TVMFFIAny& value) {
  std::vector<int64_t> all(bytes(value) / sizeof(int64_t));
  session.copy_now(all.data(), data(value), all.size() * sizeof(int64_t));
  return all;
}

// The call takes the tokens and the first one's position, and its last argument gets the logits.
void extend(Session& session, const Call& call, void* cache) {
  const std::vector<int64_t> tokens = numbers(session, call.arguments[0]);
  const int64_t first = numbers(session, call.arguments[1]).at(0);
  session.extend(tokens.data(), tokens.size(), first, data(call.arguments[call.count - 1]), cache);
}

void* in_memory(const Session& session, const TVMFFIAny* arguments) {
  const auto space = static_cast<Space>(arguments[0].v_int64);
  const size_t size = space == ARENA ? kProgram.arena_bytes : space == WEIGHTS ? kProgram.weights_bytes : 0;
  const uint64_t offset = arguments[1].v_int64;
  if (offset > size || bytes(arguments[2]) > size - offset) throw std::invalid_argument("that lies outside the session");
  return session.pointer({space, offset});
}
}  // namespace

#define ENTRY(name)                                                                                           \
  static void name(const Call& call);                                                                         \
  extern "C" int __tvm_ffi_bitsweep_##name(void*, const TVMFFIAny* arguments, int count, TVMFFIAny* result) { \
    try {                                                                                                     \
      const std::lock_guard<std::mutex> lock(sessions_mutex);                                                 \
      name({arguments, count, result});                                                                       \
      return 0;                                                                                               \
    } catch (const std::invalid_argument& error) {                                                            \
      TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());                                               \
    } catch (const std::exception& error) {                                                                   \
      TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());                                             \
    }                                                                                                         \
    return -1;                                                                                                \
  }                                                                                                           \
  static void name(const Call& call)

ENTRY(run) {
  const size_t inputs = kProgram.main.inputs.size();
  std::vector<void*> buffers;
  for (size_t i = 0; i < inputs + kProgram.main.outputs.size(); ++i) buffers.push_back(data(call.arguments[i]));
  session_for(call).run(kProgram.main, buffers.data(), buffers.data() + inputs);
}

// A cache in the host's memory travels to the GPU and back.
ENTRY(extend_cache) {
  Session& session = session_for(call);
  void* cache = data(call.arguments[2]);
  if (tensor(call.arguments[2]).device.device_type == kDLCUDA) return extend(session, call, cache);
  session.copy_now(session.staged_cache(), cache, kProgram.cache_bytes);
  extend(session, call, session.staged_cache());
  session.copy_now(cache, session.staged_cache(), kProgram.cache_bytes);
}

ENTRY(extend_own_cache) { extend(session_for(call), call, nullptr); }

// The rest are for bitsweep's own checks and timing.
ENTRY(use_driver) {
  const std::string path(static_cast<const char*>(data(call.arguments[0])), bytes(call.arguments[0]));
  sessions.clear();
  driver.emplace(path.c_str());
}

ENTRY(run_launches) {
  const TVMFFIAny* given = call.arguments;
  call.result->v_float64 = session_for(call).seconds(given[0].v_int64, given[1].v_int64, given[2].v_int64);
  call.result->type_index = kTVMFFIFloat;
}

ENTRY(read_memory) {
  Session& session = session_for(call);
  session.copy_now(data(call.arguments[2]), in_memory(session, call.arguments), bytes(call.arguments[2]));
}

ENTRY(write_memory) {
  Session& session = session_for(call);
  session.copy_now(in_memory(session, call.arguments), data(call.arguments[2]), bytes(call.arguments[2]));
}
