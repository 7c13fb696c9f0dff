# The CPU that runs the sweep.
cpu: host
