# Add your lsf_project and lsf_queue under default-resources.
executor: lsf
jobs: 100
# A retry asks for twice the memory and time.
retries: 2
latency-wait: 60
