// Causal attention over a key-value cache, which is [layer][key or value][head][position][channel].
namespace bs {
// The host fills the rows past the last token with -1. They repeat that token at its position, so
// they write what it writes, and the last row holds its result.
BITSWEEP_INLINE void positions_of(const int64_t* tokens, const int64_t* first, int64_t* checked, int64_t* positions) {
  wait_for_earlier_kernels();
  int row = threadIdx.x;
  while (row > 0 && tokens[row] < 0) --row;
  checked[threadIdx.x] = tokens[row];
  positions[threadIdx.x] = first[0] + row;
}

// A block takes one head of one row. It reads the new tokens' keys and values from `projected`,
// so it need not wait for the blocks that put them in the cache. The softmax is online: it takes
// kTile positions at a time, and scales its sums down when a tile has a larger score.
template <int kHeads, int kSize, int kCapacity, int kTile, int kThreads>
BITSWEEP_INLINE void cached_attention(const float* projected, const int64_t* positions, const int32_t* layer,
                                      float* cache, float* mixed) {
  constexpr int width = kHeads * kSize, quads = kSize / 4, slices = kThreads / quads;
  const int head = blockIdx.x % kHeads, row = blockIdx.x / kHeads;
  float* const own_cache = cache + (size_t(layer[0]) * 2 * kHeads + head) * kCapacity * kSize;
  float* const partials = reinterpret_cast<float*>(shared_memory());
  float* const shares = partials + 4 * kThreads;
  wait_for_earlier_kernels();
  const int first = positions[0], position = positions[row];
  auto cached = [&](int kind, int at) { return own_cache + (size_t(kind) * kHeads * kCapacity + at) * kSize; };
  auto fresh = [&](int part, int at) { return projected + ((at - first) * 3 + part) * width + head * kSize; };
  auto read = [](const float* vector, int quad) { return widen<float>(reinterpret_cast<const uint4*>(vector)[quad]); };

  for (int i = threadIdx.x; i < 2 * kSize; i += kThreads) {
    cached(i / kSize, position)[i % kSize] = fresh(1 + i / kSize, position)[i % kSize];
  }
  const bool sums_values = threadIdx.x < slices * quads;
  float largest = minus_infinity(), total = 0;
  Quad sum = all(0);
  for (int start = 0; start <= position; start += kTile) {
    const int end = least(start + kTile, position + 1);
    const float earlier = largest;
    for (int at = start + threadIdx.x; at < end; at += kThreads) {
      const float *query = fresh(0, position), *key = at < first ? cached(0, at) : fresh(1, at);
      float score = 0;
      BITSWEEP_UNROLL
      for (int quad = 0; quad < quads; ++quad) {
        score = dot<float>(score, narrow<float>(read(query, quad)), narrow<float>(read(key, quad)));
      }
      shares[at - start] = score / sqrtf(kSize);
      largest = larger(largest, shares[at - start]);
    }
    largest = across_block<kThreads>(largest, Larger{});
    const float rescale = expf(earlier - largest);
    total *= rescale;
    sum = each([&](int i) { return sum.at[i] * rescale; });
    for (int i = threadIdx.x; i < end - start; i += kThreads) total += shares[i] = expf(shares[i] - largest);
    __syncthreads();
    if (sums_values) {
      _Pragma("unroll 8")
      for (int at = start + threadIdx.x / quads; at < end; at += slices) {
        const Quad value = read(at < first ? cached(1, at) : fresh(2, at), threadIdx.x % quads);
        sum = each([&](int i) { return sum.at[i] + shares[at - start] * value.at[i]; });
      }
    }
    __syncthreads();
  }
  if (sums_values) reinterpret_cast<uint4*>(partials)[threadIdx.x] = narrow<float>(sum);
  total = across_block<kThreads>(total, Plus{});
  __syncthreads();
  for (int channel = threadIdx.x; channel < kSize; channel += kThreads) {
    float sum = 0;
    for (int slice = 0; slice < slices; ++slice) sum += partials[slice * kSize + channel];
    mixed[row * width + head * kSize + channel] = sum / total;
  }
}
}  // namespace bs
