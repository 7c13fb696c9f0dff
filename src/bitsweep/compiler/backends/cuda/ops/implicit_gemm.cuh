// Convolution and dense layers, as a product of pixels by output channels.
//
// A step is 32 bytes of the inputs under each pixel. Shared memory holds a ring of stages of a few
// steps each, which asynchronous copies fill while earlier ones are multiplied. Both kinds of core
// read the same tiles, and leave their sums in the same places: lane 4 * g + t has rows g and g + 8
// of every 16, and channels 4 * t to 4 * t + 3 of every 16.
namespace bs {
enum Cores { kScalar, kWarp };

// This spreads the rows that ldmatrix reads over all banks.
BITSWEEP_INLINE int swizzled(int row, int chunk) { return row * 32 + (chunk ^ (row >> 2 & 1)) * 16; }

// kWarpsDown by kWarpsAcross warps each make kDown by kAcross fragments of 16 by 16.
template <class K, Cores kCores, int kWarpsDown, int kWarpsAcross, int kDown, int kAcross,
          int kSteps, int kSlots>
struct ImplicitGemm {
  using Src = typename K::Src;
  using Dst = typename K::Dst;
  using Win = typename K::Win;
  using T = typename Src::Element;
  static constexpr int warps = kWarpsDown * kWarpsAcross, threads = 32 * warps;
  static constexpr int rows = 16 * kWarpsDown * kDown, columns = 16 * kWarpsAcross * kAcross;
  static constexpr int outputs = ceiling(Dst::padded, 16) * 16, panels = ceiling(outputs, columns);
  // With a spare row between them, the steps of one row lie in different banks.
  static constexpr int step_bytes = 32 * (rows + columns + 1), stage_bytes = kSteps * step_bytes;

  // A run is the inputs under one row of the window.
  static constexpr int pixel_bytes = Src::padded * sizeof(T), run_bytes = Win::width * pixel_bytes;
  static constexpr int run = ceiling(run_bytes, 16), chunks = Win::height * run;
  static constexpr int stages = ceiling(chunks, 2 * kSteps);
  static constexpr int alignment =
      16 | Src::stride % 16 * int{sizeof(T)} | pixel_bytes * (Win::column_gap > 1 ? 1 : Win::across | Src::pitch | (Src::left - Win::left));
  static constexpr int piece = alignment & -alignment;
  static constexpr int rows_at_once = threads / (2 * kSteps), copied_rows = rows / rows_at_once;
  static constexpr int ahead = kSlots >= stages ? stages : kSlots - 1;

  const K& k;
  // The shuffle tells the compiler that a whole warp has this number.
  const unsigned lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0) % warps;
  const int first_row = blockIdx.x / panels * rows, first_channel = blockIdx.x % panels * columns;
  const int warp_row = warp % kWarpsDown * 16, warp_column = warp / kWarpsDown * 16 * kAcross;
  // Neighbouring lanes copy neighbouring bytes.
  const int copied_row = threadIdx.x / (2 * kSteps), copied_chunk = threadIdx.x % (2 * kSteps);
  unsigned corners[copied_rows];
  Sum<K> sums[kDown][8 * kAcross];

  // Rows and channels past the end repeat the last.
  BITSWEEP_INLINE Pixel pixel(int row) const {
    constexpr bool may_pass_end = Dst::is_dynamic || Dst::images * Dst::area % rows;
    return Dst::pixel(may_pass_end ? least(first_row + row, k.images * Dst::area - 1) : first_row + row);
  }
  template <int kLast>
  BITSWEEP_INLINE int channel(int column) const {
    return Dst::padded % columns ? least(first_channel + column, kLast) : first_channel + column;
  }
  BITSWEEP_INLINE unsigned char* copied_place(unsigned char* slot, int first_row) const {
    return slot + copied_chunk / 2 * step_bytes + swizzled(copied_row, copied_chunk % 2) + first_row * 32;
  }

  BITSWEEP_INLINE void copy_inputs(int stage, unsigned char* slot) const {
    const unsigned wanted = stage * kSteps * 2 + copied_chunk;
    const bool exists = chunks % (2 * kSteps) == 0 || wanted < chunks;
    const unsigned chunk = exists ? wanted : 0, down = chunk / run * Win::row_gap * Src::pitch;
    BITSWEEP_UNROLL
    for (int part = 0; part < 16; part += piece) {
      const unsigned along = chunk % run * 16 + part;
      const int left = run_bytes % 16 ? least(run_bytes - int(along), piece) : piece;
      const int valid = exists && left > 0 ? left : 0;
      const unsigned at = (down + along / pixel_bytes * (Win::column_gap - 1)) * pixel_bytes + along;
      BITSWEEP_UNROLL
      for (int i = 0; i < copied_rows; ++i) {
        unsigned char* to = copied_place(slot, i * rows_at_once) + part;
        copy_async<piece, (Win::taps > 1)>(to, reinterpret_cast<const unsigned char*>(k.source) + (corners[i] + at), valid);
      }
    }
  }

  BITSWEEP_INLINE void copy_weights(int stage, unsigned char* slot) const {
    constexpr int in_step = kWidensWeights<K> ? columns : 2 * columns, count = kSteps * in_step;
    BITSWEEP_UNROLL
    for (int first = 0; first < count; first += threads) {
      const unsigned i = first + threadIdx.x;
      if (count % threads && i >= count) break;
      if constexpr (kWidensWeights<K>) {
        widen_weights(stage, i % kSteps, i / kSteps, slot);
      } else {
        const int column = first_channel + first / (2 * kSteps) + copied_row;
        const size_t row = outputs % columns ? least(column, outputs - 1) : column;
        copy_async<16, false>(copied_place(slot, rows + first / (2 * kSteps)),
                              k.weights + row * K::row_bytes + (stage * kSteps * 2 + copied_chunk) * 16);
      }
    }
  }

  // A stage is one unit of 32 weights.
  BITSWEEP_INLINE void widen_weights(int stage, int step, int column, unsigned char* slot) const {
    constexpr int words = kWeightBits<typename K::Weight> / 4;
    const int own = channel<outputs - 1>(channel_in_column(column));
    const int entry = (stage * 32 + step * 8) / K::span * outputs + own;
    float weights[8];
    const auto* unit = reinterpret_cast<const uint32_t*>(k.weights) + size_t(stage * outputs + own) * 4 * words;
    unpack<typename K::Weight>(unit + step * words, k.offset(entry), weights);
    const float scale = k.scale(entry);
    BITSWEEP_UNROLL
    for (int chunk = 0; chunk < 2; ++chunk) {
      *reinterpret_cast<uint4*>(slot + step * step_bytes + swizzled(rows + column, chunk)) =
          narrow<float>(each([&](int i) { return weights[4 * chunk + i] * scale; }));
    }
  }

  BITSWEEP_INLINE void multiply_by_thread(const unsigned char* step) {
    BITSWEEP_UNROLL
    for (int chunk = 0; chunk < 2; ++chunk) {
      uint4 x[2 * kDown];
      BITSWEEP_UNROLL
      for (int i = 0; i < 2 * kDown; ++i) {
        x[i] = inputs_at<K>(step + swizzled(i / 2 * 16 * kWarpsDown + warp_row + i % 2 * 8 + lane / 4, chunk));
      }
      BITSWEEP_UNROLL
      for (int j = 0; j < 4 * kAcross; ++j) {
        const int column = warp_column + j / 2 * 8 + lane % 4 * 2 + j % 2;
        const uint4 w = *reinterpret_cast<const uint4*>(step + swizzled(rows + column, chunk));
        BITSWEEP_UNROLL
        for (int i = 0; i < 2 * kDown; ++i) {
          Sum<K>& sum = sums[i / 2][sum_index(j / 4, i % 2, j % 4)];
          sum = dot<T>(sum, x[i], w);
        }
      }
    }
  }

  BITSWEEP_INLINE void multiply_by_warp(const unsigned char* step) {
    uint32_t x[kDown][4], w[4];
    BITSWEEP_UNROLL
    for (int i = 0; i < kDown; ++i) {
      load_matrices(x[i], step + swizzled(i * 16 * kWarpsDown + warp_row + lane % 16, lane / 16));
    }
    BITSWEEP_UNROLL
    for (int j = 0; j < kAcross; ++j) {
      load_matrices(w, step + swizzled(rows + warp_column + 16 * j + lane / 16 * 8 + lane % 8, lane / 8 % 2));
      BITSWEEP_UNROLL
      for (int i = 0; i < kDown; ++i) {
        mma(T{}, sums[i] + 8 * j, x[i], w[0], w[1]);
        mma(T{}, sums[i] + 8 * j + 4, x[i], w[2], w[3]);
      }
    }
  }

  BITSWEEP_INLINE void multiply(const unsigned char* slot) {
    if constexpr (kCores == kWarp) {
      BITSWEEP_UNROLL
      for (int step = 0; step < kSteps; ++step) multiply_by_warp(slot + step * step_bytes);
    } else {
      _Pragma("unroll 1")
      for (int step = 0; step < kSteps; ++step) multiply_by_thread(slot + step * step_bytes);
    }
  }

  // A thread's quads are counted down its rows, and then across its blocks of channels.
  static constexpr int quads = 2 * kDown * kAcross;
  using Operands = typename K::Operands;
  static constexpr int batch = least(quads, sizeof(Operands) <= 4 ? 4 : 2);
  BITSWEEP_INLINE int quad_channel(int quad) const {
    return first_channel + warp_column + int(lane % 4 * 4) + quad / (2 * kDown) * 16;
  }
  BITSWEEP_INLINE int read_channel(int quad) const {
    return Dst::padded % columns ? least(quad_channel(quad), Dst::padded - 4) : quad_channel(quad);
  }
  BITSWEEP_INLINE Pixel quad_pixel(int quad) const {
    return pixel(quad % (2 * kDown) / 2 * 16 * kWarpsDown + warp_row + quad % 2 * 8 + lane / 4);
  }

  // Loads are made a batch ahead, as the compiler cannot move one above a store.
  BITSWEEP_INLINE void fetch(int first, Operands (&operands)[batch]) const {
    BITSWEEP_UNROLL
    for (int i = 0; i < batch && first + i < quads; ++i) {
      operands[i] = k.fetch(read_channel(first + i), quad_pixel(first + i));
    }
  }

  BITSWEEP_INLINE void run_tile() {
    unsigned char* const ring = shared_memory();
    BITSWEEP_UNROLL
    for (int stage = 0; stage < ahead; ++stage) copy_weights(stage, ring + stage * stage_bytes);
    BITSWEEP_UNROLL
    for (int i = 0; i < copied_rows; ++i) {
      corners[i] = Src::offset(0, Win::tap(pixel(copied_row + i * rows_at_once))) * unsigned{sizeof(T)};
    }
    BITSWEEP_UNROLL
    for (int quad = 0; quad < quads; ++quad) {
      Sum<K> starts[4];
      start_sums(k, read_channel(quad), starts);
      BITSWEEP_UNROLL
      for (int i = 0; i < 4; ++i) sums[quad / 2 % kDown][sum_index(quad / (2 * kDown), quad % 2, i)] = starts[i];
    }
    if (threadIdx.x < columns / 4) k.prefetch_parameters(channel<Dst::padded - 4>(4 * threadIdx.x));

    wait_for_earlier_kernels();
    BITSWEEP_UNROLL
    for (int stage = 0; stage < ahead; ++stage) {
      copy_inputs(stage, ring + stage * stage_bytes);
      commit_copies();
    }
    BITSWEEP_UNROLL
    for (int quad = 0; quad < quads; ++quad) {
      k.prefetch_operands(read_channel(quad), quad_pixel(quad));
    }
    Dst::fill_halo(k.out, k.images);

    _Pragma("unroll 1")
    for (int stage = 0; stage < stages; ++stage) {
      wait_for_copies<ahead - 1>();
      __syncthreads();
      if (ahead < stages && stage + ahead < stages) {
        unsigned char* slot = ring + (stage + ahead) % kSlots * stage_bytes;
        copy_inputs(stage + ahead, slot);
        copy_weights(stage + ahead, slot);
      }
      commit_copies();
      multiply(ring + stage % kSlots * stage_bytes);
    }

    Operands operands[2][batch];
    fetch(0, operands[0]);
    BITSWEEP_UNROLL
    for (int quad = 0; quad < quads; ++quad) {
      if (quad % batch == 0) fetch(quad + batch, operands[(quad / batch + 1) % 2]);
      const Sum<K>* own = sums[quad / 2 % kDown];
      const Quad value = each([&](int i) { return float(own[sum_index(quad / (2 * kDown), quad % 2, i)]); });
      if (const int at = quad_channel(quad); Dst::padded % columns == 0 || at < Dst::padded) {
        write(k, value, at, quad_pixel(quad), operands[quad / batch % 2][quad % batch]);
      }
    }
  }
};
}  // namespace bs
