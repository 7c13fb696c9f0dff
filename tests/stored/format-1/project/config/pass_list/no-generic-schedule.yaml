# The operators that are left to TVM run as plain loops.
base: O3
remove: [schedule_generic]
