// A program that has chosen the second GPU, and whose input is still on its way on its own stream.
// It prints the outputs for its arguments, or the error, and then the outputs for 0, 1, 2, ...
#include <cstdio>
#include <cstdlib>

#include "net.h"

extern "C" {
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxPushCurrent_v2(void* context);
int cuCtxGetDevice(int* device);
int cuStreamCreate(void** stream, unsigned flags);
int cuMemcpyAsync(void* to, const void* from, size_t bytes, void* stream);
}

constexpr int kIds = NET_INPUT_0_BYTES / sizeof(int64_t);

void choose(int device) {
  void* context;
  cuDevicePrimaryCtxRetain(&context, device);
  cuCtxPushCurrent_v2(context);
}

void require_current(int expected) {
  int device;
  cuCtxGetDevice(&device);
  if (device != expected) exit(2);
}

void run(net_session* session, const int64_t* ids) {
  float result[NET_OUTPUT_0_BYTES / sizeof(float)];
  const void* inputs[] = {ids};
  void* outputs[] = {result};
  if (net_run(session, inputs, outputs)) {
    puts(net_error());
    return;
  }
  for (float value : result) printf("%.9g ", value);
  puts("");
}

int main(int, char** arguments) {
  int64_t given[kIds], ids[kIds] = {};
  for (int i = 0; i < kIds; ++i) given[i] = atoll(arguments[1 + i]);
  void* stream;
  choose(1);
  cuStreamCreate(&stream, 1);
  net_session* session = net_create(0);
  require_current(1);
  cuMemcpyAsync(ids, given, sizeof ids, stream);
  net_set_stream(session, stream);
  run(session, ids);

  choose(0);
  for (int i = 0; i < kIds; ++i) ids[i] = i;
  net_set_stream(session, nullptr);
  run(session, ids);
  net_destroy(session);
  require_current(0);
}
