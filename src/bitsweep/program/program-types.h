/* A program's tables. A backend's session.h first says what a `Launch` is. */
#include <stddef.h>
#include <stdint.h>

typedef enum { NUMBER, ARENA, WEIGHTS, STATE, GIVEN } Space;
/* `offset` counts bytes, the states, or the caller's buffers. `shape` is a position among the
 * sizes. */
typedef struct { uint64_t offset; int32_t shape; uint8_t space, rank, code, bits; } Operand;
/* Its arguments are `count` operands from the `first`. */
typedef struct { Launch launch; int32_t first, count; } Call;
/* It makes `count` calls from the `first`. Its operands start with its `parameters` and its
 * `outputs`. `resize` writes the sizes that follow from the dynamic dimensions. */
typedef struct {
  int32_t first, count, first_operand, operands, parameters, outputs;
  void (*resize)(const int64_t *dimensions, int64_t *sizes);
} Entry;
/* The operands start with the states. */
typedef struct {
  const char *weights;
  size_t weights_bytes, arena_bytes, scratch_bytes;
  const Entry *entries;
  const Call *calls;
  const Operand *operands;
  const int64_t *sizes;
  int32_t state_count, call_count, operand_count, size_count;
} Program;

static inline int64_t floor_divide(int64_t a, int64_t b) { return a / b - (a % b && (a < 0) != (b < 0)); }

static inline size_t operand_bytes(const Operand *operand, const int64_t *sizes) {
  size_t bytes = (operand->bits + 7) / 8;
  for (int axis = 0; axis < operand->rank; ++axis) bytes *= sizes[operand->shape + axis];
  return bytes;
}
