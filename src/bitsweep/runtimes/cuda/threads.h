// A GPU's threads, as fibers of one host thread.
//
// The schedule is the worst that CUDA allows: a warp runs as far as it can before the next one
// starts, in an order that turns round from block to block. Memory that nothing has written yet
// holds NaN. So a missing barrier gives a wrong result, not a lucky one.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

struct dim3 { unsigned x, y, z; };
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
constexpr int kPoison = 0xFF, kMostShared = BITSWEEP_MOST_SHARED, kStackBytes = 256 * 1024;
inline const char* fault = nullptr;
alignas(1024) inline unsigned char shared[kMostShared];
inline unsigned shared_bytes;

inline void require(bool condition, const char* otherwise) {
  if (!condition && !fault) fault = otherwise;
}

// Work that has been started, and takes effect only when its thread waits for it.
template <class Work>
struct Pending {
  std::vector<Work> started;
  std::vector<size_t> group_ends;
  void commit() { group_ends.push_back(started.size()); }
  void wait(size_t groups_left) {
    if (group_ends.size() <= groups_left) return;
    const size_t done = group_ends[group_ends.size() - groups_left - 1];
    for (size_t i = 0; i < done; ++i) started[i].finish();
    started.erase(started.begin(), started.begin() + done);
    group_ends.erase(group_ends.begin(), group_ends.end() - groups_left);
    for (size_t& end : group_ends) end -= done;
  }
};

struct Copy {
  unsigned char* to;
  const void* from;
  int valid, size;
  void finish() const { memset(to, 0, size), memcpy(to, from, valid); }
};

struct Product {
  void (*add)(void* sums, uint64_t a, uint64_t b, int columns);
  void* sums;
  uint64_t a, b;
  int columns;
  void finish() const { add(sums, a, b, columns); }
};

enum State { kReady, kAtExchange, kAtBarrier, kDone };
struct Thread {
  jmp_buf resume;
  State state;
  unsigned number;
  dim3 index;
  Pending<Copy> copies;
  Pending<Product> products;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

inline std::vector<std::unique_ptr<Thread>> threads;
inline Thread* current;
inline jmp_buf scheduler;
inline std::function<void()> kernel;

// swapcontext would make two system calls, so it only starts a fiber.
__attribute__((noinline)) inline void pause(State until) {
  current->state = until;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void resume(Thread& thread) {
  current = &thread, threadIdx = thread.index;
  if (!_setjmp(scheduler)) _longjmp(thread.resume, 1);
}

__attribute__((noinline)) inline void add_thread() {
  current = threads.emplace_back(new Thread).get();
  current->number = threads.size() - 1;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = current->stack.get(), start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, [] { for (;;) pause(kDone), kernel(); }, 0);
  if (!_setjmp(scheduler)) setcontext(&start);
}

// What each lane of the running warp has offered. The two sets take turns, as one lane may make
// its next offer before another has read the last.
struct alignas(64) Offer { unsigned char bytes[64]; };
inline Offer offers[2][32];
inline int offering;

template <class T>
struct Offers {
  const Offer* lanes;
  const T& operator[](int lane) const { return *reinterpret_cast<const T*>(lanes + lane); }
};

template <class T>
Offers<T> exchange(const T& own) {
  static_assert(sizeof(T) <= sizeof(Offer));
  Offer* lanes = offers[offering];
  memcpy(lanes + current->number % 32, &own, sizeof(T));
  pause(kAtExchange);
  return {lanes};
}

inline bool release(unsigned first, unsigned end, State waiting) {
  bool any = false;
  for (unsigned i = first; i < end; ++i) {
    if (threads[i]->state == waiting) threads[i]->state = kReady, any = true;
  }
  return any;
}

inline void run_block(bool backwards) {
  const unsigned count = blockDim.x * blockDim.y * blockDim.z, warps = (count + 31) / 32;
  while (threads.size() < count) add_thread();
  memset(shared, kPoison, shared_bytes);
  for (unsigned i = 0; i < count; ++i) {
    Thread& thread = *threads[i];
    thread.state = kReady;
    thread.index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    thread.copies.started.clear(), thread.copies.group_ends.clear();
    thread.products.started.clear(), thread.products.group_ends.clear();
  }
  do {
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned first = 32 * (backwards ? warps - 1 - turn : turn), end = std::min(first + 32, count);
      do {
        for (unsigned i = first; i < end; ++i) {
          if (threads[i]->state == kReady) resume(*threads[i]);
        }
        offering ^= 1;
      } while (release(first, end, kAtExchange));
    }
  } while (release(0, count, kAtBarrier));
}

inline void run_grid() {
  static unsigned blocks_run;
  for (unsigned z = 0; z < gridDim.z; ++z) {
    for (unsigned y = 0; y < gridDim.y; ++y) {
      for (unsigned x = 0; x < gridDim.x; ++x) blockIdx = {x, y, z}, run_block(blocks_run++ % 2);
    }
  }
}
}  // namespace emulator
