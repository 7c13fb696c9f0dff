/* AMX's instructions by Intel's definitions, for a CPU that traps on them.
 *
 * So the machine code that is checked is the one that ships. What would fault on the hardware, such
 * as a tile that this thread has not configured, ends the process here too.
 */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>
#include <xmmintrin.h>

enum { TILES = 8, ROWS = 16, ROW_BYTES = 64, COLUMNS = 16, DENORMALS_ARE_ZERO = 0x8040 };
/* An opcode, and then the prefix that its VEX bytes stand for. */
enum {
  LDTILECFG_OR_TILERELEASE = 0x490, TILEZERO = 0x493,
  TILELOADDT1 = 0x4B1, TILESTORED = 0x4B2, TILELOADD = 0x4B3,
  TDPBF16PS = 0x5C2, TDPBUSD = 0x5E1, TDPBSUD = 0x5E2,
};

typedef struct { uint8_t palette, start_row, reserved[14]; uint16_t row_bytes[16]; uint8_t rows[16]; } Shapes;
typedef union { uint8_t bytes[ROW_BYTES]; uint32_t words[COLUMNS]; float floats[COLUMNS]; } Row;
typedef struct { int code, is_memory, reg, rm, third, length; char *address; int64_t stride; } Instruction;

static _Thread_local struct { Shapes shapes; Row tiles[TILES][ROWS]; } unit;
static struct sigaction earlier;

/* Kernels that find this go on without Linux's permission. */
const char bitsweep_modelled_tiles = 1;

static int64_t register_value(const greg_t *saved, int number) {
  static const int PLACES[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                               REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  return saved[PLACES[number]];
}

/* The scaled index is kept apart, as it is a tile's stride. Returns the instruction's end. */
static const uint8_t *decode_address(const uint8_t *start, const greg_t *saved, Instruction *found) {
  const int mode = start[4] >> 6, has_index_byte = found->rm == 4;
  const uint8_t *next = start + 5;
  int base = found->rm;
  if (has_index_byte) {
    const int index = (*next >> 3 & 7) | (~start[1] >> 3 & 8);
    if (index != 4) found->stride = register_value(saved, index) * (1 << (*next >> 6));
    base = *next++ & 7;
  }
  const int has_base = mode || base != 5;
  int32_t displacement = 0;
  if (mode == 1) displacement = (int8_t)*next++;
  if (mode == 2 || !has_base) memcpy(&displacement, next, 4), next += 4;
  const int64_t without_base = has_index_byte ? 0 : (int64_t)next;
  found->address = (char *)(has_base ? register_value(saved, base | (~start[1] >> 2 & 8)) : without_base) + displacement;
  return next;
}

/* Returns whether it is one of AMX's. */
static int decode(const greg_t *saved, Instruction *found) {
  const uint8_t *start = (const uint8_t *)saved[REG_RIP];
  if (start[0] != 0xC4 || (start[1] & 0x1F) != 2 || start[2] & 0x84) return 0;
  if (start[3] != 0x49 && start[3] != 0x4B && start[3] != 0x5C && start[3] != 0x5E) return 0;
  *found = (Instruction){start[3] << 4 | (start[2] & 3), start[4] >> 6 != 3, start[4] >> 3 & 7, start[4] & 7, ~start[2] >> 3 & 7, 5};
  if (found->is_memory) found->length = decode_address(start, saved, found) - start;
  return 1;
}

static const char *configure(const void *address) {
  memset(&unit, 0, sizeof unit);
  if (!address) return NULL;
  const Shapes *shapes = memcpy(&unit.shapes, address, sizeof(Shapes));
  int is_wrong = shapes->palette != 1 || shapes->start_row;
  for (size_t i = 0; i < sizeof shapes->reserved; ++i) is_wrong |= shapes->reserved[i];
  for (int i = 0; i < 16; ++i) {
    is_wrong |= shapes->rows[i] > (i < TILES ? ROWS : 0) || shapes->row_bytes[i] > ROW_BYTES;
    is_wrong |= !shapes->rows[i] != !shapes->row_bytes[i] || shapes->row_bytes[i] % 4;
  }
  return is_wrong ? "the tiles' configuration is not valid" : NULL;
}

static float as_float(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }

static void add_bfloats(Row *sums, const Row *x, const Row *weights, int steps, int columns) {
  float even[COLUMNS] = {0}, odd[COLUMNS] = {0};
  for (int k = 0; k < steps; ++k)
    for (int n = 0; n < COLUMNS; ++n) {
      even[n] += as_float(x->words[k] << 16) * as_float(weights[k].words[n] << 16);
      odd[n] += as_float(x->words[k] & 0xFFFF0000) * as_float(weights[k].words[n] & 0xFFFF0000);
    }
  for (int n = 0; n < columns; ++n) sums->floats[n] += even[n] + odd[n];
}

/* One operand is signed, and the other is not. */
static void add_bytes(Row *sums, const Row *x, const Row *weights, int steps, int x_is_signed) {
  Row total = *sums;
  for (int k = 0; k < steps; ++k)
    for (int i = 0; i < 4; ++i) {
      const int value = x_is_signed ? (int8_t)x->bytes[4 * k + i] : x->bytes[4 * k + i];
      const int sign = x_is_signed ? 0 : 0x80;
      for (int n = 0; n < COLUMNS; ++n) total.words[n] += value * (((weights[k].words[n] >> 8 * i & 0xFF) ^ sign) - sign);
    }
  *sums = total;
}

static const char *multiply(int code, int sums, int x, int weights) {
  const uint8_t *rows = unit.shapes.rows;
  const uint16_t *row_bytes = unit.shapes.row_bytes;
  if (sums == x || sums == weights || x == weights) return "a product names one tile twice";
  if (rows[sums] != rows[x] || row_bytes[sums] != row_bytes[weights] || row_bytes[x] != 4 * rows[weights])
    return "the shapes of a product's tiles do not fit";
  for (int m = 0; m < rows[sums]; ++m) {
    Row *row = unit.tiles[sums] + m;
    if (code == TDPBF16PS) add_bfloats(row, unit.tiles[x] + m, unit.tiles[weights], rows[weights], row_bytes[sums] / 4);
    else add_bytes(row, unit.tiles[x] + m, unit.tiles[weights], rows[weights], code == TDPBSUD);
  }
  return NULL;
}

/* Returns why it faults, if it does. */
static const char *execute(const Instruction *given) {
  if (given->code == LDTILECFG_OR_TILERELEASE) return configure(given->is_memory ? given->address + given->stride : NULL);
  Row *tile = unit.tiles[given->reg];
  const int rows = unit.shapes.rows[given->reg], bytes = unit.shapes.row_bytes[given->reg];
  if (!rows) return "this thread has not configured the tile";
  switch (given->code) {
    case TILEZERO:
      memset(tile, 0, ROWS * sizeof(Row));
      return NULL;
    case TILELOADD: case TILELOADDT1:
      for (int i = 0; i < rows; ++i) memcpy(tile + i, given->address + i * given->stride, bytes);
      return NULL;
    case TILESTORED:
      for (int i = 0; i < rows; ++i) memcpy(given->address + i * given->stride, tile + i, bytes);
      return NULL;
    case TDPBF16PS: case TDPBUSD: case TDPBSUD:
      return multiply(given->code, given->reg, given->rm, given->third);
  }
  return "this instruction is not modelled";
}

/* A trap takes microseconds, so it goes on for as long as AMX's instructions follow each other. */
static void trap(int signal, siginfo_t *details, void *context) {
  greg_t *saved = ((ucontext_t *)context)->uc_mcontext.gregs;
  const greg_t first = saved[REG_RIP];
  const char *fault = NULL;
  _mm_setcsr(_mm_getcsr() | DENORMALS_ARE_ZERO);
  for (Instruction next; decode(saved, &next) && !(fault = execute(&next));) saved[REG_RIP] += next.length;
  if (fault) fprintf(stderr, "AMX would fault: %s\n", fault);
  /* It traps again, and then whoever came before has it. */
  if (fault || saved[REG_RIP] == first) sigaction(SIGILL, &earlier, NULL);
}

int bitsweep_model_tiles(void) {
  return sigaction(SIGILL, &(struct sigaction){.sa_sigaction = trap, .sa_flags = SA_SIGINFO}, &earlier);
}
