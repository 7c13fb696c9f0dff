// Causal attention over a key-value cache, which is [sequence][layer][key or value][head][position][channel].
namespace bs {
// A block takes one row of kTokens. The host fills all that lies past the last token with -1. Those
// repeat that token at its position in its sequence, so they write what it writes, and the end of
// a row holds its result.
template <int kSequences, int kTokens>
BITSWEEP_INLINE void positions_of(const int64_t* tokens, const int64_t* first, int64_t* checked, int64_t* positions,
                                  int64_t* sequences) {
  wait_for_earlier_kernels();
  const int index = blockIdx.x * kTokens + threadIdx.x;
  int source = index, sequence = 0;
  while (source > 0 && tokens[source] < 0) --source;
  for (int earlier = source / kTokens; sequence < kSequences - 1; ++sequence) {
    if (first[sequence] >= 0 && earlier-- == 0) break;
  }
  checked[index] = tokens[source];
  positions[index] = first[sequence] + source % kTokens;
  if (threadIdx.x == 0) sequences[blockIdx.x] = sequence;
}

// A block takes one head of one token. It reads the new tokens' keys and values from `projected`,
// so it need not wait for the blocks that put them in the cache. The softmax is online: it takes
// kTile positions at a time, and scales its sums down when a tile has a larger score.
template <int kLayers, int kHeads, int kSize, int kCapacity, int kTokens, int kTile, int kThreads>
BITSWEEP_INLINE void cached_attention(const float* projected, const int64_t* positions, const int64_t* sequences,
                                      const int32_t* layer, float* cache, float* mixed) {
  constexpr int width = kHeads * kSize, quads = kSize / 4, slices = kThreads / quads;
  const int head = blockIdx.x % kHeads, token = blockIdx.x / kHeads, row = token / kTokens;
  float* const partials = reinterpret_cast<float*>(shared_memory());
  float* const shares = partials + 4 * kThreads;
  wait_for_earlier_kernels();
  const int first = positions[row * kTokens], position = positions[token];
  cache += ((sequences[row] * kLayers + layer[0]) * 2 * kHeads + head) * kCapacity * kSize;
  projected += row * kTokens * 3 * width;
  auto cached = [&](int kind, int at) { return cache + (size_t(kind) * kHeads * kCapacity + at) * kSize; };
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
    mixed[token * width + head * kSize + channel] = sum / total;
  }
}
}  // namespace bs
