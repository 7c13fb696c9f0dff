/* Makes the calls on its standard input to the export `net`, and prints a line for each.
 *
 * No sanitizer sees inside the kernels, so each tensor of the arena, each weight and each buffer
 * is moved between pages that fault. With an argument it touches the upper one, else the lower.
 */
#include "runtime/net.c"

#include <assert.h>

enum { RUN, PREFILL, DECODE, FENCE = 1 << 24 };
static int is_upper;

typedef struct { char *mapping, *data; size_t mapped; } Fenced;

static Fenced fenced(size_t bytes) {
  bytes = rounded_up(bytes, ALIGNMENT);
  const size_t inner = bytes + -bytes % getpagesize(), mapped = inner + 2 * FENCE;
  char *mapping = mmap(NULL, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  assert(mapping != MAP_FAILED && !mprotect(mapping + FENCE, inner, PROT_READ | PROT_WRITE));
  return (Fenced){mapping, mapping + FENCE + (is_upper ? inner - bytes : 0), mapped};
}

/* A storage ends where the next one that these operands use starts. */
static void fence_storages(Session *session, int first, int count, Space space, int64_t total) {
  for (int64_t start = 0, end; start < total; start = end) {
    end = total;
    for (int i = first; i < first + count; ++i)
      if (OPERANDS[i].space == space && OPERANDS[i].offset > start && OPERANDS[i].offset < end) end = OPERANDS[i].offset;
    const Fenced moved = fenced(end - start);
    if (space == WEIGHTS) {
      memcpy(moved.data, PROGRAM.weights + start, end - start);
      assert(!mprotect(moved.mapping + FENCE, moved.mapped - 2 * FENCE, PROT_READ));
    }
    for (int i = first; i < first + count; ++i)
      if (OPERANDS[i].space == space && OPERANDS[i].offset == start) session->tensors[i].data = moved.data;
  }
}

static int64_t number(void) {
  int64_t value;
  return fread(&value, sizeof value, 1, stdin) ? value : -1;
}

static Fenced array(void) {
  const size_t bytes = number();
  const Fenced buffer = fenced(bytes);
  assert(fread(buffer.data, 1, bytes, stdin) == bytes);
  return buffer;
}

static int run(net_session *session) {
  Fenced buffers[NET_INPUTS + NET_OUTPUTS + 1];
  void *pointers[NET_INPUTS + NET_OUTPUTS];
  const Fenced sizes = buffers[NET_INPUTS + NET_OUTPUTS] = array();
  int status = 0;
#ifdef NET_SIZES
  status = net_resize(session, (const int64_t *)sizes.data);
#endif
  for (int i = 0; i < NET_INPUTS + NET_OUTPUTS; ++i) {
    buffers[i] = i < NET_INPUTS ? array() : fenced(session->bytes[RESULTS[i - NET_INPUTS]]);
    pointers[i] = buffers[i].data;
  }
  if (!status) status = net_run(session, (const void *const *)pointers, pointers + NET_INPUTS);
  for (int i = 0; i <= NET_INPUTS + NET_OUTPUTS; ++i) munmap(buffers[i].mapping, buffers[i].mapped);
  return status;
}

static int generate(net_session *session, int call) {
#ifdef NET_POSITIONS
  const Fenced tokens = array(), numbers = array(), result = fenced(NET_VOCABULARY * sizeof(float));
  float *logits = (float *)result.data;
  const int64_t *given = (const int64_t *)tokens.data, *count_and_first = (const int64_t *)numbers.data;
  const int status = call == PREFILL ? net_prefill(session, given, count_and_first[0], count_and_first[1], logits)
                                     : net_decode(session, *given, count_and_first[1], logits);
  munmap(tokens.mapping, tokens.mapped), munmap(numbers.mapping, numbers.mapped), munmap(result.mapping, result.mapped);
  return status;
#else
  abort();
#endif
}

int main(int count, char **arguments) {
  is_upper = count > 1;
  net_session *session = net_create(1 + is_upper);
  assert(session);
  for (const Entry *entry = ENTRIES; entry->resize; ++entry)
    fence_storages(session->runtime, entry->first_operand, entry->operands, ARENA, PROGRAM.arena_bytes);
  fence_storages(session->runtime, 0, PROGRAM.operand_count, WEIGHTS, PROGRAM.weights_bytes);
  for (int i = 0; i <= is_upper; ++i) {
    Worker *worker = session->runtime->pool.workers + i;
    worker->scratch = fenced(PROGRAM.scratch_bytes).data, worker->scratch_end = worker->scratch + PROGRAM.scratch_bytes;
  }
  for (int i = 0; i < STATES; ++i) session->states[i] = fenced(STATE_BYTES[i]).data;
  for (int call; (call = number()) >= 0;)
    puts((call == RUN ? run(session) : generate(session, call)) ? net_error() : "ok");
  net_destroy(session);
  return 0;
}
