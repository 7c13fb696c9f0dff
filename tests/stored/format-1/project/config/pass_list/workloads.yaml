# Reports the sizes of each matrix product as it runs.
base: O3
add: [record_workloads]
