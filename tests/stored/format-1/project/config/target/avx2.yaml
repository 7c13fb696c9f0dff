# AVX2 and FMA.
cpu: haswell
triple: x86_64-linux-gnu
