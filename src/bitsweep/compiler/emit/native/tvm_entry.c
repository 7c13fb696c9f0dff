/* What the functions of a library's virtual machine call. Each calling thread borrows a session. */
#define _GNU_SOURCE
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#include "session.h"

/* All that depends on the model is in another object, so that this one is compiled only once. */
extern __attribute__((visibility("hidden"))) const Program *const MODEL_PROGRAM;
extern __attribute__((visibility("hidden"))) const int COMPILED_THREADS;

typedef struct Idle { Session *session; pid_t process; struct Idle *next; } Idle;
static Idle *idle;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static int fail(const char *kind, const char *message) {
  return TVMFFIErrorSetRaisedFromCStr(kind, message), -1;
}

static _Thread_local int chosen_threads;

/* TVM is not asked, as that would start its own pool, which pins the caller to the first CPU. */
static int wanted_threads(void) {
  static _Atomic int usual;
  if (chosen_threads) return chosen_threads;
  const char *stated = getenv("TVM_NUM_THREADS");
  if (stated && atoi(stated) > 0) return atoi(stated);
  return usual ? usual : (usual = usable_threads(COMPILED_THREADS));
}

/* A child process has its parent's sessions, but not their threads. */
static void discard(Idle *own) {
  own->process == getpid() ? session_close(own->session) : session_free(own->session);
  free(own);
}

static Idle *borrow(void) {
  const int threads = wanted_threads();
  pthread_mutex_lock(&turn);
  Idle **link = &idle;
  while (*link && (*link)->session->pool.threads != threads) link = &(*link)->next;
  Idle *own = *link;
  if (own) *link = own->next;
  pthread_mutex_unlock(&turn);
  if (own && own->process == getpid()) return own;
  if (own) discard(own);
  if ((own = malloc(sizeof(Idle))) && (own->session = session_open(MODEL_PROGRAM, threads)))
    return own->process = getpid(), own;
  free(own);
  fail("MemoryError", "the system gives the model no memory or no threads");
  return NULL;
}

static int give_back(Idle *own, int status) {
  pthread_mutex_lock(&turn);
  own->next = idle, idle = own;
  pthread_mutex_unlock(&turn);
  return status;
}

/* Its threads must not outlive its code. */
__attribute__((destructor)) static void unload(void) {
  pthread_mutex_lock(&turn);
  for (Idle *own; (own = idle); discard(own)) idle = own->next;
  pthread_mutex_unlock(&turn);
}

static int launch(Task task, void *data, int count) {
  if (running) return session_launch(running, task, data);
  Idle *own = borrow();
  return own ? give_back(own, session_launch(own->session, task, data)) : -1;
}

/* Hidden, or TVM's loader would put its own pool here. */
__attribute__((visibility("hidden"))) int (*__TVMBackendParallelLaunch)(Task, void *, int) = launch;

static const DLTensor *tensor_in(const TVMFFIAny *value) {
  const int is_object = value->type_index == kTVMFFITensor;
  return is_object ? (const DLTensor *)((const char *)value->v_obj + sizeof(TVMFFIObject)) : value->v_ptr;
}

static void *data_of(const TVMFFIAny *value) { return (char *)tensor_in(value)->data + tensor_in(value)->byte_offset; }

static int is_readable(const TVMFFIAny *value) {
  const DLTensor *tensor = tensor_in(value);
  int64_t stride = 1;
  for (int axis = tensor->ndim - 1; axis >= 0 && tensor->strides && stride; stride *= tensor->shape[axis--])
    if (tensor->shape[axis] > 1 && tensor->strides[axis] != stride) return 0;
  return tensor->device.device_type == kDLCPU && (uintptr_t)data_of(value) % ALIGNMENT == 0;
}

/* The entry's number and its dynamic dimensions come before its tensors. */
static int run(const TVMFFIAny *arguments, int count, double *seconds) {
  int64_t numbers[count];
  void *given[count];
  int first = 0;
  for (; first < count && arguments[first].type_index == kTVMFFIInt; ++first) numbers[first] = arguments[first].v_int64;
  for (int i = first; i < count; ++i) {
    if (!is_readable(arguments + i))
      return fail("ValueError", "a tensor must be on the CPU, contiguous and aligned, as tvm.runtime.tensor makes it");
    given[i - first] = data_of(arguments + i);
  }
  Idle *own = borrow();
  return own ? give_back(own, session_run(own->session, (int)numbers[0], numbers + 1, given, seconds)) : -1;
}

int __tvm_ffi_bitsweep_use_threads(void *self, const TVMFFIAny *arguments, int count, TVMFFIAny *result) {
  if (arguments->type_index != kTVMFFIInt || arguments->v_int64 < 1 || arguments->v_int64 > MOST_TASKS)
    return fail("ValueError", "threads must be a whole number from 1 to 65535");
  chosen_threads = (int)arguments->v_int64;
  return 0;
}

/* Ends the sessions that no call is using. */
int __tvm_ffi_bitsweep_release(void *self, const TVMFFIAny *arguments, int count, TVMFFIAny *result) {
  return unload(), 0;
}

int __tvm_ffi_bitsweep_run(void *self, const TVMFFIAny *arguments, int count, TVMFFIAny *result) {
  return run(arguments, count, NULL);
}

/* Its last tensor gets the seconds of each call. */
int __tvm_ffi_bitsweep_time(void *self, const TVMFFIAny *arguments, int count, TVMFFIAny *result) {
  return run(arguments, count - 1, data_of(arguments + count - 1));
}
