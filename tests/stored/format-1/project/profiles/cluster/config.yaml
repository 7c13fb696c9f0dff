# PBS, LSF, SGE or Slurm, whichever is found. Options of the scheduler's own can follow the command.
executor: cluster-generic
cluster-generic-submit-cmd: python -m bitsweep.sweep.submit
jobs: 100
# A retry asks for twice the memory and time.
retries: 2
latency-wait: 60
