# AVX-512 with the 8-bit dot product.
cpu: cascadelake
triple: x86_64-linux-gnu
