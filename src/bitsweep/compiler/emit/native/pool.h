/* Threads that share a kernel's parallel loop.
 *
 * A loop starts with one write, to a word that all workers watch. Each takes the same fraction of
 * every loop, whose data its cache is likely to hold, and touches no other worker's memory. Only if
 * the loop lasts do they help each other. So a slow or sleeping thread holds nobody up.
 */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cpus.h"

/* What TVM's parallel loops take: a task runs one of `count` near-equal ranges. */
typedef struct { void *barrier; int32_t count; } Partition;
typedef int (*Task)(int index, Partition *partition, void *data);

enum { TASKS_PER_THREAD = 32, MOST_TASKS = 0xFFFF, SPINS_PER_YIELD = 512, CACHE_LINES = 128 };
/* Longer than the pause between two runs in a loop, and too short to notice as load. */
static const double AWAKE_SECONDS = 0.002;
/* A look at another worker's tasks costs a cache miss on both sides. A thread that has finished
 * waits this long for each worker before it pays that. */
static const double PATIENCE_SECONDS = 0.2e-6;
/* With less work than this, a thread takes longer to hear of it and report than to do it. */
static const double SHORTEST_SHARE_SECONDS = 0.5e-6;

/* A loop's number, and in the lowest 16 bits a count that holds for that loop only. So nothing has
 * to be reset between loops. */
typedef uint64_t Stamp;
static const Stamp CLOSING = UINT64_MAX;
static inline Stamp number_of(Stamp stamp) { return stamp & ~(Stamp)MOST_TASKS; }
static inline int count_of(Stamp stamp) { return stamp & MOST_TASKS; }

typedef struct Pool Pool;
typedef struct {
  /* Of the tasks of its range. With an earlier loop's number, all of them are. */
  _Alignas(CACHE_LINES) _Atomic Stamp unclaimed;
  /* The tasks that its thread has run, of any range. */
  _Alignas(CACHE_LINES) _Atomic Stamp finished;
  /* A stack for its thread's kernels. */
  _Alignas(CACHE_LINES) char *scratch;
  char *scratch_start, *scratch_end;
  Pool *pool;
  pthread_t thread;
  int first_cpu;
} Worker;

struct Pool {
  /* Its count is the width: so many workers have a range. */
  _Alignas(CACHE_LINES) _Atomic Stamp loop;
  _Atomic int tasks;
  Task task;
  void *data;
  /* These seldom change. */
  _Alignas(CACHE_LINES) Worker *workers;
  int threads, is_crowded;
  _Atomic int sleepers, has_failed;
  pthread_mutex_t mutex;
  pthread_cond_t wakes;
};

static _Thread_local Worker *this_worker;

static double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static void pause_core(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
  __asm__ volatile("yield");
#endif
}

/* Returns whether it let other threads run. */
static int spin(unsigned *spins, unsigned spins_per_yield) {
  if (++*spins % spins_per_yield == 0) return sched_yield(), 1;
  return pause_core(), 0;
}

/* Where the threads outnumber the CPUs, some are always absent, and waiting for them is in vain. */
static double patience(const Pool *pool) { return pool->is_crowded ? 0 : PATIENCE_SECONDS * pool->threads; }

static int range_start(int tasks, int owner, int width) { return ((int64_t)tasks * owner + width - 1) / width; }

/* Runs what is left of the owner's range, and returns how many tasks that was.
 *
 * `loop` may have ended. Then no claim succeeds, and one that does keeps the loop from ending. */
static int run_range(Worker *worker, Stamp loop, int owner) {
  Pool *pool = worker->pool;
  const Stamp number = number_of(loop);
  Partition partition = {NULL, atomic_load_explicit(&pool->tasks, memory_order_acquire)};
  const int first = range_start(partition.count, owner, count_of(loop));
  const int end = range_start(partition.count, owner + 1, count_of(loop));
  _Atomic Stamp *unclaimed = &pool->workers[owner].unclaimed;
  char *scratch = worker->scratch;
  int done = 0;
  for (Stamp seen = *unclaimed; number_of(seen) <= number;) {
    const int left = seen < number ? end - first : count_of(seen);
    if (!left) break;
    /* Few claims, each of which leaves most of the rest to helpers. */
    const int claimed = (left + 3) / 4;
    if (!atomic_compare_exchange_weak(unclaimed, &seen, number + left - claimed)) continue;
    for (int task = end - left; task < end - left + claimed; ++task) {
      if (!pool->task(task, &partition, pool->data)) continue;
      /* A kernel that fails does not return its scratch. */
      worker->scratch = scratch;
      pool->has_failed = 1;
    }
    done += claimed, seen = number + left - claimed;
  }
  if (done) {
    const Stamp before = atomic_load_explicit(&worker->finished, memory_order_relaxed);
    atomic_store_explicit(&worker->finished, (before < number ? number : before) + done, memory_order_release);
  }
  return done;
}

/* Neighbours come first, as they share the most caches. */
static void help(Worker *worker, Stamp loop) {
  Pool *pool = worker->pool;
  const int width = count_of(loop), index = (int)(worker - pool->workers);
  for (int step = 1; step <= width && pool->loop == loop; ++step) run_range(worker, loop, (index + step) % width);
}

/* Whether no other loop starts for a while. */
static int lasts(Pool *pool, Stamp loop) {
  const double until = seconds_now() + patience(pool);
  while (pool->loop == loop && seconds_now() < until) pause_core();
  return pool->loop == loop;
}

static Stamp loop_after(Pool *pool, Stamp last) {
  double until = 0;
  for (unsigned spins = 0; pool->loop == last;) {
    if (!spin(&spins, pool->is_crowded ? 1 : SPINS_PER_YIELD)) continue;
    if (!until) until = seconds_now() + AWAKE_SECONDS;
    if (seconds_now() < until) continue;
    pthread_mutex_lock(&pool->mutex);
    ++pool->sleepers;
    if (pool->loop == last) pthread_cond_wait(&pool->wakes, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
  }
  return pool->loop;
}

static void *serve(void *argument) {
  Worker *worker = this_worker = argument;
  Pool *pool = worker->pool;
  const int index = (int)(worker - pool->workers);
  move_to_cpu(worker->first_cpu);
  for (Stamp loop = loop_after(pool, 0); loop != CLOSING; loop = loop_after(pool, loop)) {
    if (index < count_of(loop)) run_range(worker, loop, index);
    if (lasts(pool, loop)) help(worker, loop);
  }
  return NULL;
}

static void announce(Pool *pool, Stamp loop) {
  pool->loop = loop;
  if (!pool->sleepers) return;
  pthread_mutex_lock(&pool->mutex);
  pool->sleepers = 0;
  pthread_cond_broadcast(&pool->wakes);
  pthread_mutex_unlock(&pool->mutex);
}

static int has_ended(const Pool *pool, Stamp loop, int tasks) {
  for (int i = 0; i < pool->threads; ++i) {
    const Stamp finished = atomic_load_explicit(&pool->workers[i].finished, memory_order_acquire);
    if (finished > number_of(loop)) tasks -= count_of(finished);
  }
  return !tasks;
}

static int task_count(int64_t steps, int threads) {
  if (steps <= 0 || threads == 1) return threads;
  const int most = threads < MOST_TASKS / TASKS_PER_THREAD ? threads * TASKS_PER_THREAD : MOST_TASKS;
  const int64_t steps_per_task = (steps + most - 1) / most;
  return (int)((steps + steps_per_task - 1) / steps_per_task);
}

/* How many threads start on a loop that would take one of them `seconds`. It is halved, so that
 * neighbouring loops mostly agree. The others still help if the loop was misjudged. */
static int width_for(double seconds, int threads) {
  while (seconds && threads > 2 && seconds < threads * SHORTEST_SHARE_SECONDS) threads = (threads + 1) / 2;
  return threads;
}

/* `steps` is the loop's length, and `seconds` its time on one thread, which this learns. Either is
 * 0 if it is not known. */
static int pool_launch(Pool *pool, Task task, void *data, int64_t steps, double *seconds) {
  const int tasks = task_count(steps, pool->threads), wanted = width_for(*seconds, pool->threads);
  if (tasks == 1) return task(0, &(Partition){NULL, 1}, data) ? -1 : 0;
  const Stamp loop = (pool->loop | MOST_TASKS) + 1 + (wanted < tasks ? wanted : tasks);
  pool->task = task, pool->data = data;
  atomic_store_explicit(&pool->tasks, tasks, memory_order_release);
  announce(pool, loop);

  const double started = seconds_now();
  const int done = run_range(pool->workers, loop, 0);
  const double now = seconds_now(), found = done ? (now - started) * tasks / done : 0;
  /* Noise only adds time, so the least is kept, unless the work has clearly grown. */
  if (found < *seconds || found > 2 * *seconds) *seconds = found;

  while (seconds_now() < now + patience(pool) && !has_ended(pool, loop, tasks)) pause_core();
  if (!has_ended(pool, loop, tasks)) help(pool->workers, loop);
  for (unsigned spins = 0; !has_ended(pool, loop, tasks);) spin(&spins, SPINS_PER_YIELD);
  if (!pool->has_failed) return 0;
  pool->has_failed = 0;
  return -1;
}

static void join_threads(Pool *pool, int started) {
  announce(pool, CLOSING);
  for (int i = 1; i < started; ++i) pthread_join(pool->workers[i].thread, NULL);
  pthread_cond_destroy(&pool->wakes);
  pthread_mutex_destroy(&pool->mutex);
  free(pool->workers);
}

static void pool_close(Pool *pool) { join_threads(pool, pool->threads); }

/* The caller is the first of the `threads`. Returns 0 on success. */
static int pool_open(Pool *pool, int threads) {
  if (threads < 1 || threads > MOST_TASKS) return -1;
  *pool = (Pool){.threads = threads, .is_crowded = threads > 1 && allowed_cpus() < threads};
  if (!(pool->workers = aligned_alloc(_Alignof(Worker), threads * sizeof(Worker)))) return -1;
  memset(pool->workers, 0, threads * sizeof(Worker));
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wakes, NULL);
  Placement placement = placement_from(sched_getcpu());
  for (int i = 0; i < threads; ++i) {
    pool->workers[i].pool = pool;
    if (i) pool->workers[i].first_cpu = next_core(&placement);
  }
  /* Signals are the application's. A thread inherits its creator's mask. */
  sigset_t all, before;
  sigfillset(&all);
  /* A fault is the thread's own, and the model of AMX's tiles handles this one. */
  sigdelset(&all, SIGILL);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int started = 1;
  while (started < threads && !pthread_create(&pool->workers[started].thread, NULL, serve, pool->workers + started))
    ++started;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return started < threads ? (join_threads(pool, started), -1) : 0;
}
