# Set sge-pe to your site's parallel environment.
executor: sge
sge-pe: smp
jobs: 100
# A retry asks for twice the memory and time.
retries: 2
latency-wait: 60
