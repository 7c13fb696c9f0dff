# This CPU, serving as many inputs as it can: a session on each core, so no thread waits for another.
cpu: host
threads: 1
streams: auto
