// The few calls of llama.cpp that a baseline needs, without its structures, for ctypes.
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "llama.h"

// Is given, for one product with a weight, the squares of its inputs summed over the tokens, as
// [matrices][width], and the tokens that each matrix saw. Only experts have several matrices.
using Observer = void (*)(const char* weight, int matrices, int width, const double* squares, const double* counts);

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

template <class T>
const T* At(const ggml_tensor* tensor, int64_t i0, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
  const size_t offset = i0 * tensor->nb[0] + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3];
  return reinterpret_cast<const T*>(static_cast<const char*>(tensor->data) + offset);
}

bool IsProductWithWeight(const ggml_tensor* node) {
  if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID) return false;
  return std::string_view(node->src[0]->name).ends_with(".weight") && node->src[1]->type == GGML_TYPE_F32;
}

// llama.cpp first asks whether a node is wanted, and calls again once it has computed that node.
bool Observe(ggml_tensor* node, bool is_asking, void* observer) {
  if (is_asking) return IsProductWithWeight(node);
  const ggml_tensor *weight = node->src[0], *input = node->src[1];
  const int64_t width = weight->ne[0], matrices = weight->ne[2];
  std::vector<double> squares(matrices * width), counts(matrices);
  auto add = [&](int64_t matrix, const float* row) {
    for (int64_t i = 0; i < width; ++i) squares[matrix * width + i] += double(row[i]) * row[i];
    ++counts[matrix];
  };
  if (node->op == GGML_OP_MUL_MAT_ID) {
    const ggml_tensor* experts = node->src[2];
    for (int64_t token = 0; token < experts->ne[1]; ++token) {
      for (int64_t slot = 0; slot < experts->ne[0]; ++slot) {
        add(*At<int32_t>(experts, slot, token), At<float>(input, 0, slot % input->ne[1], token));
      }
    }
  } else {
    for (int64_t row = 0; row < ggml_nrows(input); ++row) {
      const int64_t plane = row / input->ne[1], head = plane % input->ne[2];
      add(head * matrices / input->ne[2], At<float>(input, 0, row % input->ne[1], head, plane / input->ne[2]));
    }
  }
  reinterpret_cast<Observer>(observer)(weight->name, matrices, width, squares.data(), counts.data());
  return true;
}
}  // namespace

extern "C" {
const char* bridge_error() { return first_error.c_str(); }

// `importance` ends with an entry that has no name, or is null.
int bridge_quantize(const char* source, const char* result, int type, int wide_edges, int threads,
                    const llama_model_imatrix_data* importance) {
  Start();
  llama_model_quantize_params how = llama_model_quantize_default_params();
  how.ftype = static_cast<llama_ftype>(type);
  how.nthread = threads;
  how.imatrix = importance;
  how.pure = !wide_edges;
  if (wide_edges) how.output_tensor_type = how.token_embedding_type = GGML_TYPE_Q8_0;
  return llama_model_quantize(source, result, &how);
}

llama_model* bridge_load(const char* path) {
  Start();
  return llama_model_load_from_file(path, llama_model_default_params());
}
void bridge_unload(llama_model* model) { llama_model_free(model); }
int bridge_most_positions(const llama_model* model) { return llama_model_n_ctx_train(model); }
int bridge_vocabulary(const llama_model* model) { return llama_vocab_n_tokens(llama_model_get_vocab(model)); }

llama_context* bridge_open(llama_model* model, int threads, int positions, int sequences, int flash_attention,
                           Observer observer) {
  llama_context_params how = llama_context_default_params();
  how.n_ctx = how.n_batch = positions * sequences;
  how.n_seq_max = sequences;
  how.n_threads = how.n_threads_batch = threads;
  how.flash_attn_type = static_cast<llama_flash_attn_type>(flash_attention);
  if (observer) how.cb_eval = Observe, how.cb_eval_user_data = reinterpret_cast<void*>(observer);
  return llama_init_from_model(model, how);
}
void bridge_close(llama_context* context) { llama_free(context); }

// Each token has its sequence and position, and replaces what that sequence holds from there on.
// Gives the last `rows` of their logits.
int bridge_extend(llama_context* context, const int* tokens, const int* sequences, const int* positions, int count,
                  int rows, float* logits) {
  llama_batch batch = llama_batch_init(count, 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    if (!i || sequences[i] != sequences[i - 1]) llama_memory_seq_rm(llama_get_memory(context), sequences[i], positions[i], -1);
    batch.token[i] = tokens[i], batch.pos[i] = positions[i], batch.logits[i] = i >= count - rows;
    batch.n_seq_id[i] = 1, batch.seq_id[i][0] = sequences[i];
  }
  const int status = llama_decode(context, batch);
  llama_batch_free(batch);
  const size_t row_bytes = sizeof(float) * bridge_vocabulary(llama_get_model(context));
  if (!status) std::memcpy(logits, llama_get_logits(context), rows * row_bytes);
  return status;
}
}
