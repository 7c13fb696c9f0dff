// Depthwise convolution and pooling. Neighbouring threads write neighbouring quads.
namespace bs {
struct Place { int channel; Pixel pixel; bool exists; };

// Of the index-th strip of kPixels in a row. The last strip is moved back to fit. The threads go
// through a whole image for kChannels channels at a time.
template <class Dst, int kPixels = 1, int kChannels = Dst::padded>
BITSWEEP_INLINE Place place_of(unsigned index, int images) {
  constexpr unsigned quads = kChannels / 4, planes = Dst::padded / kChannels, strips = ceiling(Dst::width, kPixels);
  const unsigned row = index / quads / strips, plane = row / Dst::height;
  const int x = least(index / quads % strips * kPixels, Dst::width - kPixels);
  return {int(plane % planes * kChannels + index % quads * 4),
          {int(plane / planes), int(row % Dst::height), x},
          plane < images * planes};
}

// The weights are [tap][channel], as floats or as 32-bit integers.
template <class K, int kPixels>
BITSWEEP_INLINE void depthwise(const K& k) {
  using Win = typename K::Win;
  const Place own = place_of<typename K::Dst, kPixels>(blockIdx.x * blockDim.x + threadIdx.x, k.images);
  wait_for_earlier_kernels();
  K::Dst::fill_halo(k.out, k.images);
  if (!own.exists) return;
  Sum<K> sums[kPixels][4];
  BITSWEEP_UNROLL
  for (int p = 0; p < kPixels; ++p) start_sums(k, own.channel, sums[p]);
  _Pragma("unroll 3")
  for (int row = 0; row < Win::height; ++row) {
    BITSWEEP_UNROLL
    for (int column = 0; column < Win::width; ++column) {
      const int tap = row * Win::width + column;
      const uint4 bits = __ldg(reinterpret_cast<const uint4*>(k.weights + tap * K::Dst::padded + own.channel));
      BITSWEEP_UNROLL
      for (int p = 0; p < kPixels; ++p) {
        const Pixel at = Win::tap({own.pixel.image, own.pixel.y, own.pixel.x + p}, row, column);
        const auto x = *K::Src::quad(k.source, own.channel, at);
        BITSWEEP_UNROLL
        for (int i = 0; i < 4; ++i) {
          if constexpr (is<Sum<K>, int>) {
            sums[p][i] += int(x >> 8 * i & 255) * int(i == 0 ? bits.x : i == 1 ? bits.y : i == 2 ? bits.z : bits.w);
          } else {
            const Quad inputs = rounded<typename K::Rounding>(widen<typename K::Src::Element>(x));
            sums[p][i] += inputs.at[i] * widen<float>(bits).at[i];
          }
        }
      }
    }
  }
  BITSWEEP_UNROLL
  for (int p = 0; p < kPixels; ++p) {
    const Pixel at = {own.pixel.image, own.pixel.y, own.pixel.x + p};
    write(k, each([&](int i) { return float(sums[p][i]); }), own.channel, at);
  }
}

// Taps count from kTop to before kBottom, and from kLeft to before kRight. With kShared, the
// lanes of a warp share out one large window.
template <class K, bool kMean, bool kShared, int kTop, int kLeft, int kBottom, int kRight>
BITSWEEP_INLINE void pool(const K& k) {
  using Win = typename K::Win;
  using Combine = std::conditional_t<kMean, Plus, Larger>;
  constexpr int lanes = kShared ? 32 : 1;
  const Place own = place_of<typename K::Dst>((blockIdx.x * blockDim.x + threadIdx.x) / lanes, k.images);
  wait_for_earlier_kernels();
  K::Dst::fill_halo(k.out, k.images);
  if (!own.exists) return;
  Quad total = all(kMean ? 0 : minus_infinity());
  float count = 0;
  _Pragma("unroll 9")
  for (int tap = threadIdx.x % lanes; tap < Win::taps; tap += lanes) {
    const Pixel at = Win::tap(own.pixel, tap / Win::width, tap % Win::width);
    if (at.y >= kTop && at.y < kBottom && at.x >= kLeft && at.x < kRight) {
      const Quad value = K::Src::read(k.source, own.channel, at);
      total = each([&](int i) { return Combine{}(total.at[i], value.at[i]); });
      count += 1;
    }
  }
  if constexpr (kShared) {
    total = each([&](int i) { return across_warp(total.at[i], Combine{}); });
    count = across_warp(count, Plus{});
  }
  if (kMean) total = each([&](int i) { return total.at[i] / count; });
  if (threadIdx.x % lanes == 0) write(k, total, own.channel, own.pixel);
}
}  // namespace bs
