/* Calls the export `net` from four threads on unaligned buffers, beside the export `other`. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "net.h"
#include "other.h"

enum { CALLERS = 4, RUNS = 1000 };
static char images[CALLERS][NET_INPUT_0_BYTES], expected[CALLERS][NET_OUTPUT_0_BYTES];
static _Thread_local int allocations;

void *__real_malloc(size_t), *__real_calloc(size_t, size_t), *__real_aligned_alloc(size_t, size_t);
void *__wrap_malloc(size_t size) { return ++allocations, __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return ++allocations, __real_calloc(count, size); }
void *__wrap_aligned_alloc(size_t to, size_t size) { return ++allocations, __real_aligned_alloc(to, size); }

static void *call(void *number) {
  net_session *session = net_create(1 + (size_t)number % 3);
  char *input = aligned_alloc(64, 64 + sizeof images), *output = aligned_alloc(64, 64 + sizeof expected / 64 * 64);
  assert(session && allocations);
  allocations = 0;
  for (size_t run = 0; run < RUNS; ++run) {
    const size_t which = (run + (size_t)number) % CALLERS, shift = run % 3 * 4;
    const void *inputs[] = {memcpy(input + shift, images[which], sizeof *images)};
    void *outputs[] = {output + shift};
    assert(!net_run(session, inputs, outputs) && !memcmp(*outputs, expected[which], sizeof *expected));
  }
  assert(!allocations);
  net_destroy(session), free(input), free(output);
  return NULL;
}

int main(void) {
  assert(fread(images, sizeof images, 1, stdin) && fread(expected, sizeof expected, 1, stdin));
  pthread_t callers[CALLERS];
  for (size_t i = 0; i < CALLERS; ++i) pthread_create(callers + i, NULL, call, (void *)i);
  for (size_t i = 0; i < CALLERS; ++i) pthread_join(callers[i], NULL);

  other_session *other = other_create(3);
  char scores[sizeof *expected];
  assert(!other_run(other, (const void *[]){images[0]}, (void *[]){scores}));
  assert(!memcmp(scores, expected[0], sizeof scores));
  assert(other_run(other, (const void *[]){NULL}, (void *[]){scores}) && strstr(other_error(), "input 0"));
  assert(!*net_error() && !net_create(-1) && strstr(net_error(), "threads"));
  usleep(200000);
  const clock_t before = clock();
  usleep(300000);
  printf("%f\n", (double)(clock() - before) / CLOCKS_PER_SEC);
  other_destroy(other);
  return 0;
}
