# AVX-512 without the 8-bit dot product.
cpu: skylake-avx512
triple: x86_64-linux-gnu
