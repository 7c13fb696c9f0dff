# Each rule asks for its own memory, time and nodes. Add your account under default-resources.
executor: slurm
jobs: 100
# A retry asks for twice the memory and time.
retries: 2
latency-wait: 60
# squeue works without an accounting daemon.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 5
