# An H100 or H200.
cpu: host
cuda: sm_90
cluster:
  gpus: 1
emulated_inputs: 4
