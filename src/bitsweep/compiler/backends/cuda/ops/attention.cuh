// Causal attention, alone or over a key-value cache, which is
// [sequence][layer][key or value][head][position][channel].
namespace bs {
// A thread takes one token. The first `rows` rows have positions, each in the next sequence that takes part.
BITSWEEP_INLINE void positions_of(const int64_t* tokens, const int64_t* first, int64_t* checked, int64_t* positions,
                                  int64_t* sequences, int batch, int length, int given, int rows) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x, row = index / length;
  wait_for_earlier_kernels();
  if (row < batch) checked[index] = tokens[index];
  if (row >= rows) return;
  int sequence = 0;
  for (int earlier = row; sequence < given - 1; ++sequence) {
    if (first[sequence] >= 0 && earlier-- == 0) break;
  }
  positions[index] = first[sequence] + index % length;
  if (index % length == 0) sequences[row] = sequence;
}

// Four channels of a head that has kSize. Those past its end are zeros.
template <class K, int kSize = K::size>
BITSWEEP_INLINE Quad head_quad(const float* head, int channel) {
  if constexpr (K::is_aligned) return widen<float>(*reinterpret_cast<const uint4*>(head + channel));
  else return each([&](int i) { return channel + i < kSize ? head[channel + i] : 0.0f; });
}

// The same after rotary embedding, by the angles in the tables' row `angles`.
template <class K>
BITSWEEP_INLINE Quad rotated_quad(const K& k, const float* head, int channel, size_t angles) {
  const Quad x = head_quad<K>(head, channel);
  if constexpr (K::rotates) {
    constexpr int middle = K::size / 2;
    auto partner = [](int at) { return at < middle ? at + middle : at - middle; };
    const Quad other = K::is_aligned ? head_quad<K>(head, partner(channel))
                                     : each([&](int i) { return head[least(partner(channel + i), K::size - 1)]; });
    const Quad cosines = head_quad<K>(k.cosines + angles * K::size, channel);
    const Quad sines = head_quad<K>(k.sines + angles * K::size, channel);
    return each([&](int i) {
      return fmaf(x.at[i], cosines.at[i], (channel + i < middle ? -other.at[i] : other.at[i]) * sines.at[i]);
    });
  } else {
    return x;
  }
}

// kTogether quads of the key are asked for at once.
template <class K, int kTogether, class Function>
BITSWEEP_INLINE float score_of(const uint4* query, Function key_quad) {
  float product = 0;
  _Pragma("unroll kTogether")
  for (int channel = 0; channel < K::size; channel += 4) {
    product = dot<float>(product, query[channel / 4], narrow<float>(key_quad(channel)));
  }
  if constexpr (K::softcap > 0) return K::softcap * tanhf(product * (K::scale / K::softcap));
  else return product * K::scale;
}

// A block takes one head of one token. It reads the new tokens' keys and values from their sources,
// so it need not wait for the blocks that put them in the cache. The softmax is online: it takes
// K::tile positions at a time, and scales its sums down when a tile has a larger score.
template <class K>
BITSWEEP_INLINE void attention(const K& k) {
  constexpr int threads = K::threads, group = K::heads / K::key_heads;
  constexpr int value_quads = ceiling(K::value_size, 4), slices = threads / value_quads;
  const int head = blockIdx.x % K::heads, key_head = head / group, index = blockIdx.x / K::heads;
  const int row = index / k.tokens, token = index % k.tokens;
  float* const partials = reinterpret_cast<float*>(shared_memory());
  uint4* const query = reinterpret_cast<uint4*>(partials + 4 * threads);
  float* const shares = reinterpret_cast<float*>(query + ceiling(K::size, 4));
  wait_for_earlier_kernels();

  int first = 0;
  float* cache = nullptr;
  if constexpr (K::capacity > 0) {
    first = k.positions[index - token];
    cache = k.cache + ((k.sequences[row] * K::layers + k.layer[0]) * 2 * K::key_heads + key_head) * K::capacity * K::slot;
  }
  const int position = first + token;
  auto cached = [&](int kind, int at) { return cache + (size_t(kind) * K::key_heads * K::capacity + at) * K::slot; };
  auto source_row = [&](int at) { return size_t(index + at - position); };
  auto angles = [&](int at) { return K::capacity > 0 ? source_row(at) : size_t(at); };
  auto new_key = [&](int at, int channel) {
    return rotated_quad(k, k.keys + source_row(at) * K::key_pitch + key_head * K::size, channel, angles(at));
  };
  auto new_value = [&](int at) { return k.values + source_row(at) * K::value_pitch + key_head * K::value_size; };

  const float* const new_query = k.queries + size_t(index) * K::query_pitch + head * K::size;
  for (int channel = 4 * threadIdx.x; channel < K::size; channel += 4 * threads) {
    query[channel / 4] = narrow<float>(rotated_quad(k, new_query, channel, angles(position)));
  }
  if (K::capacity > 0 && head % group == 0) {
    for (int channel = 4 * threadIdx.x; channel < K::size; channel += 4 * threads) {
      const Quad key = new_key(position, channel);
      BITSWEEP_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (channel + i < K::size) cached(0, position)[channel + i] = key.at[i];
      }
    }
    for (int i = threadIdx.x; i < K::value_size; i += threads) cached(1, position)[i] = new_value(position)[i];
  }
  __syncthreads();

  const bool sums_values = threadIdx.x < slices * value_quads;
  const int oldest = K::window > 0 && position >= K::window ? position + 1 - K::window : 0;
  float largest = minus_infinity(), total = 0;
  Quad sum = all(0);
  for (int start = oldest; start <= position; start += K::tile) {
    const int end = least(start + K::tile, position + 1);
    const float earlier = largest;
    for (int at = start + threadIdx.x; at < end; at += threads) {
      // A rotation makes four loads for each quad, and they would not all fit in registers.
      constexpr int old_quads = 16, new_quads = K::rotates ? 2 : old_quads;
      shares[at - start] = at < first ? score_of<K, old_quads>(query, [&](int channel) { return head_quad<K>(cached(0, at), channel); })
                                      : score_of<K, new_quads>(query, [&](int channel) { return new_key(at, channel); });
      largest = larger(largest, shares[at - start]);
    }
    largest = across_block<threads>(largest, Larger{});
    const float rescale = expf(earlier - largest);
    total *= rescale;
    sum = each([&](int i) { return sum.at[i] * rescale; });
    for (int i = threadIdx.x; i < end - start; i += threads) total += shares[i] = expf(shares[i] - largest);
    __syncthreads();
    if (sums_values) {
      _Pragma("unroll 8")
      for (int at = start + threadIdx.x / value_quads; at < end; at += slices) {
        const Quad value = head_quad<K, K::value_size>(at < first ? cached(1, at) : new_value(at), threadIdx.x % value_quads * 4);
        sum = each([&](int i) { return sum.at[i] + shares[at - start] * value.at[i]; });
      }
    }
    __syncthreads();
  }
  if (sums_values) reinterpret_cast<uint4*>(partials)[threadIdx.x] = narrow<float>(sum);
  total = across_block<threads>(total, Plus{});
  __syncthreads();
  for (int channel = threadIdx.x; channel < K::value_size; channel += threads) {
    float sum = 0;
    for (int slice = 0; slice < slices; ++slice) sum += partials[slice * 4 * value_quads + channel];
    k.mixed[size_t(blockIdx.x) * K::value_size + channel] = sum / total;
  }
}
}  // namespace bs
