// The few calls of llama.cpp that a baseline needs, without its structures, for ctypes.
#include <algorithm>
#include <cstring>
#include <string>

#include "llama.h"

namespace {
std::string first_error;

void Start() {
  first_error.clear();
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR && first_error.empty()) first_error = text;
      },
      nullptr);
  llama_backend_init();
}

const llama_model* ModelOf(void* context) { return llama_get_model(static_cast<llama_context*>(context)); }
}  // namespace

extern "C" {
const char* bridge_error() { return first_error.c_str(); }

// With `wide_edges`, the embedding and the head get Q8_0. Every other tensor gets the type itself.
int bridge_quantize(const char* source, const char* result, int type, int wide_edges) {
  Start();
  llama_model_quantize_params how = llama_model_quantize_default_params();
  how.ftype = static_cast<llama_ftype>(type);
  how.pure = true;
  if (wide_edges) how.output_tensor_type = how.token_embedding_type = GGML_TYPE_Q8_0;
  return llama_model_quantize(source, result, &how);
}

void* bridge_open(const char* path, int threads, int positions, int flash_attention) {
  Start();
  llama_model* model = llama_model_load_from_file(path, llama_model_default_params());
  if (!model) return nullptr;
  llama_context_params how = llama_context_default_params();
  how.n_ctx = how.n_batch = std::min(positions, llama_model_n_ctx_train(model));
  how.n_threads = how.n_threads_batch = threads;
  how.flash_attn_type = static_cast<llama_flash_attn_type>(flash_attention);
  return llama_init_from_model(model, how);
}

int bridge_positions(void* context) { return llama_n_batch(static_cast<llama_context*>(context)); }
int bridge_vocabulary(void* context) { return llama_vocab_n_tokens(llama_model_get_vocab(ModelOf(context))); }

// Forgets the tokens from `first` on, reads these there, and gives the last `rows` of their logits.
int bridge_extend(void* opened, const int* tokens, int count, int first, int rows, float* logits) {
  auto* context = static_cast<llama_context*>(opened);
  llama_memory_seq_rm(llama_get_memory(context), 0, first, -1);
  llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    batch.token[i] = tokens[i], batch.pos[i] = first + i, batch.logits[i] = i >= count - rows;
    batch.n_seq_id[i] = 1, batch.seq_id[i][0] = 0;
  }
  const int status = llama_decode(context, batch);
  llama_batch_free(batch);
  if (!status) std::memcpy(logits, llama_get_logits(context), sizeof(float) * rows * bridge_vocabulary(opened));
  return status;
}
}
