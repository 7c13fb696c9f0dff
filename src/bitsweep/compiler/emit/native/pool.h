/* Threads that share a kernel's parallel loop.
 *
 * Each thread starts on the same part of every loop, whose data its cache is likely to hold, and
 * then helps with what the others have left. So a slow or sleeping thread holds nobody up.
 */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* What TVM's parallel loops take: a task runs one of `count` near-equal ranges. */
typedef struct { void *barrier; int32_t count; } Division;
typedef int (*Task)(int index, Division *division, void *data);

enum { TASKS_PER_THREAD = 32, MOST_TASKS = 0xFFFF, SPINS_PER_YIELD = 512 };
/* Longer than the pause between two runs in a loop, and too short to notice as load. */
static const double AWAKE_SECONDS = 0.002;

typedef struct Pool Pool;
typedef struct {
  /* The end in the upper half and the next task in the lower, so that one exchange claims it. */
  _Alignas(128) _Atomic uint32_t range;
  _Atomic int unfinished;
  Task task;
  void *data;
  Division division;
  Pool *pool;
  pthread_t thread;
  /* Memory for its thread's kernels, where TVM's runtime does not give them any. */
  _Alignas(128) char *scratch;
  char *scratch_end;
} Share;

static _Thread_local Share *own_share;

struct Pool {
  Share *shares;
  int threads;
  _Atomic int sleepers, has_failed, is_closing;
  pthread_mutex_t mutex;
  pthread_cond_t wakes;
};

static double seconds_now(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Returns whether it let other processes run, which matters where they outnumber the cores. */
static int spin(unsigned *spins) {
  if (++*spins % SPINS_PER_YIELD == 0) return sched_yield(), 1;
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__) || defined(__arm__)
  __asm__ volatile("yield");
#endif
  return 0;
}

static int has_tasks(uint32_t range) { return (range & MOST_TASKS) < range >> 16; }

/* A share is not filled again while a task of it is unfinished, so a claim makes it safe to read. */
static void work_on(Share *share) {
  uint32_t range = atomic_load(&share->range);
  while (has_tasks(range)) {
    if (!atomic_compare_exchange_weak(&share->range, &range, range + 1)) continue;
    if (share->task(range & MOST_TASKS, &share->division, share->data)) share->pool->has_failed = 1;
    atomic_fetch_sub(&share->unfinished, 1);
    range = atomic_load(&share->range);
  }
}

static void work_from(Pool *pool, int first) {
  for (int i = 0; i < pool->threads; ++i) work_on(pool->shares + (first + i) % pool->threads);
}

static void wait_for_tasks(Share *own) {
  Pool *pool = own->pool;
  double until = 0;
  for (unsigned spins = 0; !has_tasks(own->range) && !pool->is_closing;) {
    if (!spin(&spins)) continue;
    if (!until) until = seconds_now() + AWAKE_SECONDS;
    if (seconds_now() < until) continue;
    pthread_mutex_lock(&pool->mutex);
    ++pool->sleepers;
    if (!has_tasks(own->range) && !pool->is_closing) pthread_cond_wait(&pool->wakes, &pool->mutex);
    pthread_mutex_unlock(&pool->mutex);
    until = 0;
  }
}

static void *serve(void *share) {
  Share *own = own_share = share;
  for (wait_for_tasks(own); !own->pool->is_closing; wait_for_tasks(own))
    work_from(own->pool, (int)(own - own->pool->shares));
  return NULL;
}

static void wake(Pool *pool) {
  pthread_mutex_lock(&pool->mutex);
  pool->sleepers = 0;
  pthread_cond_broadcast(&pool->wakes);
  pthread_mutex_unlock(&pool->mutex);
}

/* `steps` is the loop's length, or 0 if that is not known. */
static int pool_launch(Pool *pool, Task task, void *data, int64_t steps) {
  const int threads = pool->threads;
  int count = threads;
  if (steps > 0 && threads > 1) {
    const int most = threads < MOST_TASKS / TASKS_PER_THREAD ? threads * TASKS_PER_THREAD : MOST_TASKS;
    const int64_t each = (steps + most - 1) / most;
    count = (int)((steps + each - 1) / each);
  }
  for (int i = threads - 1; i >= 0; --i) {
    Share *share = pool->shares + i;
    const uint32_t first = ((int64_t)count * i + threads - 1) / threads;
    const uint32_t end = ((int64_t)count * (i + 1) + threads - 1) / threads;
    share->task = task, share->data = data, share->division.count = count;
    atomic_store_explicit(&share->unfinished, end - first, memory_order_relaxed);
    share->range = end << 16 | first;
  }
  if (pool->sleepers) wake(pool);
  work_from(pool, 0);
  unsigned spins = 0;
  for (int i = 0; i < threads; ++i)
    while (pool->shares[i].unfinished) spin(&spins);
  return pool->has_failed ? (pool->has_failed = 0, -1) : 0;
}

static void join_threads(Pool *pool, int started) {
  pool->is_closing = 1;
  wake(pool);
  for (int i = 1; i < started; ++i) pthread_join(pool->shares[i].thread, NULL);
  pthread_cond_destroy(&pool->wakes);
  pthread_mutex_destroy(&pool->mutex);
  free(pool->shares);
}

static void pool_close(Pool *pool) { join_threads(pool, pool->threads); }

/* The caller is one of the `threads`. Returns 0 on success. */
static int pool_open(Pool *pool, int threads) {
  *pool = (Pool){.threads = threads};
  if (threads < 1 || threads > MOST_TASKS) return -1;
  if (!(pool->shares = aligned_alloc(_Alignof(Share), threads * sizeof(Share)))) return -1;
  memset(pool->shares, 0, threads * sizeof(Share));
  pthread_mutex_init(&pool->mutex, NULL);
  pthread_cond_init(&pool->wakes, NULL);
  for (int i = 0; i < threads; ++i) pool->shares[i].pool = pool;
  /* Signals are the application's. A thread inherits its creator's mask. */
  sigset_t all, before;
  sigfillset(&all);
  /* A fault is the thread's own, and the model of AMX's tiles handles this one. */
  sigdelset(&all, SIGILL);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int started = 1;
  while (started < threads && !pthread_create(&pool->shares[started].thread, NULL, serve, pool->shares + started))
    ++started;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return started < threads ? (join_threads(pool, started), -1) : 0;
}
