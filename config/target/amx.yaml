# Sapphire Rapids, whose tiles multiply int8 and bf16.
cpu: sapphirerapids
triple: x86_64-linux-gnu
# No kernel needs these, and without them more CPUs can run the rest on modelled tiles.
attributes: [-avx512fp16, -avxvnni]
