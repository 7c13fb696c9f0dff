# This CPU, on one thread.
cpu: host
threads: 1
