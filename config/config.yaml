defaults:
  - _self_
  - dataset: imagenet
  - experiment: default

models: [resnet18]
targets: [host]
precisions: [fp32, int8]
# Null means [O3], or [tuned] once a key under `tuning` is set.
passes: null
batches: [1]
baselines: [onnxruntime]

# Threads of every runtime that is timed; null means the physical cores that may be used.
threads: null

# Sizes for a model's open dimensions: +shapes.MODEL.INPUT=[1,3,320,320]
shapes: {}

# Further rows with some layers in float: [{model: NAME, precision: int8, layers: [PATTERN]}]
float_layers: []

calibration:
  # Any folder of images; null reserves a tenth of the data set.
  path: null
  count: 128
  # Of its text files.
  encoding: utf-8

# For each row of a precision that ends in -r.
reconstruction:
  seconds: 1800

# For each combination; the first to run out ends its tuning.
tuning:
  seconds: 60
  trials: 1000
  # Add metaschedule to search the operators that have no generator too.
  searches: [generators]
  # Folders or files of records from elsewhere. With seconds=0, nothing is measured again.
  records: []

latency:
  # The least that is timed.
  rounds: 10
  seconds: 0.5
  # A row whose interval is wider than 4% gets more rounds, up to this time.
  most_seconds: 1.5

# The report recommends the fastest row that keeps this share of the float model's top-1.
report:
  accuracy_limit: 0.99
  # For a model that is scored by its signal-to-noise ratio.
  least_snr_db: 20
# Names this sweep's entry under results/history/.
label: null
# Keep the IR after each phase, and each kernel's code.
dump_ir: false
# Seconds that one call of a compiled model may take before its row fails.
timeout: 600
max_combinations: 2000
