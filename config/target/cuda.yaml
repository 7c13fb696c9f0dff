# This machine's GPU; without one, the code is built for sm_90.
cpu: host
cuda: native
cluster:
  gpus: 1
emulated_inputs: 4
