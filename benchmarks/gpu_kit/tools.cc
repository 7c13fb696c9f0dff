// What measure.py needs of a row's session, for ctypes. A failure ends the process with its cause.
#include "program.h"

extern "C" {
DecoderSession* open_session() { return new DecoderSession(MODEL); }
void close_session(DecoderSession* session) { delete session; }
void run(Session* session, const void* input, void* output) { session->run(0, &input, &output); }
void extend(DecoderSession* session, const int64_t* tokens, int count, int first, void* logits) {
  session->extend(DECODER, {tokens, tokens + count}, count, {first}, logits);
}
double seconds(Session* session, int first, int count, int repeats) { return session->seconds(first, count, repeats); }
Handle load(Session* session, const void* image) { return session->load(image ? image : MODEL.image); }

void replace(Session* session, int index, Handle module, const char* kernel, int blocks, int threads, int shared_bytes) {
  Launch launch = CALLS[index].launch;
  launch.kernel = kernel, launch.block[0] = threads, launch.shared_bytes = shared_bytes;
  session->replace(index, module, launch, blocks);
}
}
