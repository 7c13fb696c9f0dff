# Every tensor gets storage of its own.
base: O3
remove: [plan_memory]
