/* Runs many loops on as many threads as its argument says, and asserts what a kernel relies on. */
#define _GNU_SOURCE
#include <assert.h>
#include <unistd.h>

#include "pool.h"

enum { LONGEST = 5000, LOOPS = 1500 };

/* Its memory is plain, so that ThreadSanitizer sees any order that the pool does not give. */
typedef struct { int steps, failing, *before, *after; } Loop;

/* Divided as TVM does it. A step reads what another thread wrote in the loop before. */
static int advance(int index, Partition *partition, void *data) {
  const Loop *loop = data;
  const int length = (loop->steps + partition->count - 1) / partition->count;
  int status = 0;
  for (int step = index * length; step < (index + 1) * length && step < loop->steps; ++step) {
    loop->after[step] += loop->before[loop->steps - 1 - step] + 1;
    status |= step == loop->failing;
  }
  return -status;
}

static void every_step_runs_once(Pool *pool) {
  static int values[2][LONGEST], expected[2][LONGEST];
  for (int number = 0; number < LOOPS; ++number) {
    const int steps = rand() % 8 ? 1 + rand() % 200 : 1 + rand() % LONGEST, from = number % 2;
    const int failing = rand() % 16 ? -1 : rand() % steps;
    /* Loops of any width, some of unknown length, and some that must wake the workers. */
    double seconds = rand() % 64 * SHORTEST_SHARE_SECONDS;
    if (number % 500 == 0) usleep(3e6 * AWAKE_SECONDS);
    Loop loop = {steps, failing, values[from], values[!from]};
    assert(pool_launch(pool, advance, &loop, rand() % 8 ? steps : 0, &seconds) == (failing < 0 ? 0 : -1));
    advance(0, &(Partition){NULL, 1}, &(Loop){steps, -1, expected[from], expected[!from]});
    assert(!memcmp(values[!from], expected[!from], steps * sizeof(int)));
    for (int step = 0; step < steps; ++step) values[!from][step] = expected[!from][step] %= 1000;
  }
}

static pthread_barrier_t barrier;

static int meet(int index, Partition *partition, void *arrived) {
  pthread_barrier_wait(&barrier);
  return ((int *)arrived)[index] = 1, 0;
}

static void all_threads_take_part(Pool *pool) {
  int *arrived = calloc(pool->threads, sizeof(int));
  pthread_barrier_init(&barrier, NULL, pool->threads);
  assert(!pool_launch(pool, meet, arrived, pool->threads, &(double){0}));
  for (int i = 0; i < pool->threads; ++i) assert(arrived[i]);
}

/* The first task ends only after all that its thread had not yet claimed. */
static int wait_for_most(int index, Partition *partition, void *data) {
  _Atomic int *done = data;
  while (!index && *done < partition->count - TASKS_PER_THREAD / 4) usleep(100);
  return ++*done, 0;
}

static void a_stalled_thread_is_helped(Pool *pool, double seconds) {
  _Atomic int done = 0;
  const int steps = 2 * TASKS_PER_THREAD;
  assert(!pool_launch(pool, wait_for_most, &done, steps, &seconds) && done == steps);
}

int main(int count, char **arguments) {
  Pool pool;
  assert(!pool_open(&pool, atoi(arguments[1])));
  every_step_runs_once(&pool);
  all_threads_take_part(&pool);
  a_stalled_thread_is_helped(&pool, 1e-9);
  pool_close(&pool);
  assert(width_for(0, 64) == 64 && width_for(1e-3, 64) == 64 && width_for(5e-6, 64) == 8 && width_for(1e-9, 64) == 2);
  return 0;
}
