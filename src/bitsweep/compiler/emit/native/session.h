/* Runs a program: a table of kernel calls, whose tensors lie in one arena. */
#include <sys/mman.h>

#include "cpus.h"
#include "pool.h"

/* The kernels' calling convention: DLPack's tensor, and TVM's tagged value. */
typedef struct {
  void *data;
  int32_t device, device_index, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} Tensor;
typedef struct { int32_t tag, padding; union { int64_t number; void *pointer; }; } Value;
typedef int (*Kernel)(void *self, Value *arguments, int32_t count, Value *result);
enum { CPU_DEVICE = 1, NUMBER_TAG = 1, TENSOR_TAG = 7, ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

/* Without a kernel, a call copies its first operand to its second. The lengths of its parallel
 * loops are among the sizes, as is the value of a NUMBER. */
typedef struct { Kernel kernel; int32_t loops, loop_count; } Launch;
#include "program-types.h"

typedef struct {
  Pool pool;
  const Program *program;
  char *mapping;
  Tensor *tensors;
  Value *values;
  int64_t *sizes;
  const Launch *launch;
  int launches;
} Session;

static _Thread_local Session *running;

static int session_launch(Session *session, Task task, void *data) {
  const Launch *launch = session->launch;
  const int has_loops = launch && launch->loop_count;
  const int64_t steps = has_loops ? session->sizes[launch->loops + session->launches++ % launch->loop_count] : 0;
  return pool_launch(&session->pool, task, data, steps);
}

static size_t mapped_bytes(const Program *program) { return program->arena_bytes + 2 * HUGE_PAGE; }

static void session_free(Session *session) {
  if (session->mapping != MAP_FAILED) munmap(session->mapping, mapped_bytes(session->program));
  free(session->tensors), free(session->values), free(session->sizes), free(session);
}

static void session_close(Session *session) {
  pool_close(&session->pool);
  session_free(session);
}

/* NULL if the system gives no memory or no threads. */
static Session *session_open(const Program *program, int threads) {
  Session *session = calloc(1, sizeof(Session));
  if (!session) return NULL;
  session->program = program;
  session->mapping = mmap(NULL, mapped_bytes(program), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  session->tensors = calloc(program->operand_count + 1, sizeof(Tensor));
  session->values = calloc(program->operand_count + 1, sizeof(Value));
  session->sizes = calloc(program->size_count + 1, sizeof(int64_t));
  if (session->mapping == MAP_FAILED || !session->tensors || !session->values || !session->sizes ||
      pool_open(&session->pool, threads))
    return session_free(session), NULL;
  /* A blocked tensor is read a plane apart, which on small pages misses the TLB at every step. */
  char *arena = session->mapping + -(uintptr_t)session->mapping % HUGE_PAGE;
  madvise(arena, program->arena_bytes + -program->arena_bytes % HUGE_PAGE, MADV_HUGEPAGE);
  memcpy(session->sizes, program->sizes, program->size_count * sizeof(int64_t));
  for (int i = 0; i < program->operand_count; ++i) {
    const Operand *operand = program->operands + i;
    char *base = operand->space == WEIGHTS ? (char *)program->weights : arena;
    session->tensors[i] = (Tensor){base + operand->offset, CPU_DEVICE, 0, operand->rank, operand->code, operand->bits, 1,
                                   session->sizes + operand->shape, NULL, 0};
    session->values[i].tag = operand->space == NUMBER ? NUMBER_TAG : TENSOR_TAG;
    session->values[i].pointer = session->tensors + i;
  }
  return session;
}

/* `given` holds the parameters and then the outputs. `seconds`, if not NULL, gets each call's time. */
static int session_run(Session *session, int number, const int64_t *dimensions, void *const *given, double *seconds) {
  const Program *program = session->program;
  const Entry *entry = program->entries + number;
  entry->resize(dimensions, session->sizes);
  void *states[program->state_count + 1];
  for (int i = 0; i < entry->parameters; ++i) {
    const Operand *parameter = program->operands + entry->first_operand + i;
    if (parameter->space == STATE) states[parameter->offset] = given[i];
  }
  for (int i = entry->first_operand; i < entry->first_operand + entry->operands; ++i) {
    const Operand *operand = program->operands + i;
    if (operand->space == GIVEN) session->tensors[i].data = given[operand->offset];
    if (operand->space == STATE) session->tensors[i].data = states[operand->offset];
    if (operand->space == NUMBER) session->values[i].number = session->sizes[operand->shape];
  }
  int status = 0;
  running = session;
  for (int i = 0; i < entry->count && !status; ++i) {
    const Call *call = program->calls + entry->first + i;
    const Tensor *tensors = session->tensors + call->first;
    const double started = seconds ? seconds_now() : 0;
    Value result = {0};
    session->launch = &call->launch, session->launches = 0;
    if (call->launch.kernel) status = call->launch.kernel(NULL, session->values + call->first, call->count, &result);
    else memcpy(tensors[1].data, tensors[0].data, operand_bytes(program->operands + call->first, session->sizes));
    if (seconds) seconds[i] = seconds_now() - started;
  }
  running = NULL, session->launch = NULL;
  return status;
}
