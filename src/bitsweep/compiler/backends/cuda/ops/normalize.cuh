// Softmax, layer norm and RMS norm over a pixel's channels, and group norm.
namespace bs {
enum Normalization { kSoftmax, kLayerNorm, kRmsNorm };

// kLanes threads take a pixel: one warp, or a whole block.
template <class K, Normalization kKind, int kLanes>
BITSWEEP_INLINE void normalize(const K& k, float epsilon) {
  using Src = typename K::Src;
  const unsigned index = (blockIdx.x * blockDim.x + threadIdx.x) / kLanes;
  const int first = threadIdx.x % kLanes * 4;
  if (first < Src::padded) k.prefetch_parameters(first);
  wait_for_earlier_kernels();
  K::Dst::fill_halo(k.out, k.images);
  if (index >= k.images * Src::area) return;
  const Pixel at = Src::pixel(index);
  auto reduce = [&](float total, auto combine, auto term) {
    _Pragma("unroll 4")
    for (int channel = first; channel < Src::channels; channel += 4 * kLanes) {
      const Quad x = Src::read(k.source, channel, at);
      BITSWEEP_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (Src::channels % 4 == 0 || channel + i < Src::channels) total = combine(total, term(x.at[i]));
      }
    }
    return across_block<kLanes>(total, combine);
  };
  auto itself = [](float x) { return x; };
  float centre, gain;
  if constexpr (kKind == kSoftmax) {
    centre = reduce(minus_infinity(), Larger{}, itself);
    gain = 1 / reduce(0, Plus{}, [&](float x) { return expf(x - centre); });
  } else {
    centre = kKind == kRmsNorm ? 0 : reduce(0, Plus{}, itself) / Src::channels;
    const float squares = reduce(0, Plus{}, [&](float x) { return (x - centre) * (x - centre); });
    gain = 1 / sqrtf(squares / Src::channels + epsilon);
  }
  for (int channel = first; channel < Src::padded; channel += 4 * kLanes) {
    const Quad x = Src::read(k.source, channel, at);
    const Quad normal = each([&](int i) {
      const float centred = x.at[i] - centre;
      return channel + i < Src::channels ? (kKind == kSoftmax ? expf(centred) : centred) * gain : 0.0f;
    });
    write(k, normal, channel, at);
  }
}

// A block takes kSpan channels of one image: the fewest that are whole groups and whole quads.
template <class K, int kSize, int kSpan, int kThreads>
BITSWEEP_INLINE void group_norm(const K& k, float epsilon) {
  using Src = typename K::Src;
  constexpr int area = Src::area, spans = ceiling(Src::padded, kSpan);
  const int image = blockIdx.x / spans, first = blockIdx.x % spans * kSpan;
  wait_for_earlier_kernels();
  K::Dst::fill_halo(k.out, k.images);
  float means[kSpan / kSize] = {}, gains[kSpan / kSize] = {};
  BITSWEEP_UNROLL
  for (int group = 0; group < kSpan / kSize; ++group) {
    if (first + group * kSize >= Src::channels) break;
    auto mean_of = [&](auto term) {
      double total = 0;
      for (int i = threadIdx.x; i < kSize * area; i += kThreads) {
        total += term(as_float(k.source[Src::offset(first + group * kSize + i % kSize, Src::pixel(image * area + i / kSize))]));
      }
      return across_block<kThreads>(total / (kSize * area), Plus{});
    };
    const float mean = means[group] = mean_of([](float x) { return x; });
    gains[group] = 1 / sqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + epsilon);
  }
  for (int i = threadIdx.x; i < kSpan / 4 * area; i += kThreads) {
    const int own = i % (kSpan / 4) * 4;
    if (first + own >= Src::padded) continue;
    const Pixel at = Src::pixel(image * area + i / (kSpan / 4));
    const Quad x = Src::read(k.source, first + own, at);
    write(k, each([&](int j) { return (x.at[j] - means[(own + j) / kSize]) * gains[(own + j) / kSize]; }), first + own, at);
  }
}
}  // namespace bs
