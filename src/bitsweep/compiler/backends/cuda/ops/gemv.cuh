// A dense layer on one row. A block makes 8 channels, and its lanes share out the inputs.
namespace bs {
template <class K, int kThreads>
BITSWEEP_INLINE void gemv(const K& k) {
  using T = typename K::Src::Element;
  constexpr int outputs = ceiling(K::Dst::padded, 16) * 16, inputs = K::Src::padded;
  constexpr int unit = kWidensWeights<K> ? 32 : 32 / sizeof(T), in_chunk = 16 / sizeof(T);
  constexpr int unit_chunks = unit * kWeightBits<typename K::Weight> / 128;
  constexpr int units = ceiling(inputs, unit), slices = kThreads / 8, turns = ceiling(units, slices);
  // So many units are asked for at once, the first of them before the source is ready.
  constexpr int batch = least(turns, 8 / unit_chunks);
  const int channel = blockIdx.x * 8 + threadIdx.x % 8, slice = threadIdx.x / 8;
  if (threadIdx.x < 2) k.prefetch_parameters(blockIdx.x * 8 + 4 * threadIdx.x);

  Sum<K> sum = 0;
  for (int first = 0; first < turns; first += batch) {
    uint4 stored[batch][unit_chunks];
    float offsets[batch][4], scales[batch][4];
    BITSWEEP_UNROLL
    for (int i = 0; i < batch; ++i) {
      const int own = least((first + i) * slices + slice, units - 1);
      const auto* from = reinterpret_cast<const uint4*>(k.weights) + size_t(own * outputs + channel) * unit_chunks;
      if constexpr (!kWidensWeights<K>) {
        from = reinterpret_cast<const uint4*>(k.weights + size_t(column_of_channel(channel)) * K::row_bytes) + own * unit_chunks;
      }
      BITSWEEP_UNROLL
      for (int chunk = 0; chunk < unit_chunks; ++chunk) stored[i][chunk] = __ldg(from + chunk);
      if constexpr (kWidensWeights<K>) {
        BITSWEEP_UNROLL
        for (int part = 0; part < 4; ++part) {
          const int entry = unsigned(own * 32 + (K::span % 32 ? part * 8 : 0)) / K::span * outputs + channel;
          offsets[i][part] = k.offset(entry), scales[i][part] = k.scale(entry);
        }
      }
    }
    if (first == 0) wait_for_earlier_kernels();
    BITSWEEP_UNROLL
    for (int i = 0; i < batch; ++i) {
      const int start = ((first + i) * slices + slice) * unit;
      BITSWEEP_UNROLL
      for (int part = 0; part < (kWidensWeights<K> ? 4 : 2); ++part) {
        const int at = start + part * (kWidensWeights<K> ? 8 : in_chunk);
        if (at >= inputs) break;
        if constexpr (kWidensWeights<K>) {
          float weights[8], partial = 0;
          const auto* words = reinterpret_cast<const uint32_t*>(stored[i]);
          unpack<typename K::Weight>(words + part * unit_chunks, offsets[i][part], weights);
          BITSWEEP_UNROLL
          for (int half = 0; half < 8; half += 4) {
            const uint4 w = narrow<float>(each([&](int j) { return weights[half + j]; }));
            partial = dot<T>(partial, inputs_at<K>(k.source + at + half), w);
          }
          sum += partial * scales[i][part];
        } else {
          sum = dot<T>(sum, inputs_at<K>(k.source + at), stored[i][part]);
        }
      }
    }
  }

  __shared__ Sum<K> of_warp[kThreads / 32][8];
  sum = across_warp<8>(sum, Plus{});
  if (threadIdx.x % 32 < 8) of_warp[threadIdx.x / 32][threadIdx.x % 32] = sum;
  __syncthreads();
  if (threadIdx.x < 2) {
    const int first = blockIdx.x * 8 + 4 * threadIdx.x;
    Sum<K> totals[4];
    start_sums(k, first, totals);
    const Quad value = each([&](int i) {
      for (int warp = 0; warp < kThreads / 32; ++warp) totals[i] += of_warp[warp][4 * threadIdx.x + i];
      return float(totals[i]);
    });
    write(k, value, first, {0, 0, 0});
  }
  K::Dst::fill_halo(k.out, k.images);
}
}  // namespace bs
