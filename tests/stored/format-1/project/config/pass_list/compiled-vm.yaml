# The virtual machine's program is compiled, not interpreted.
base: O3
vm: compiled
