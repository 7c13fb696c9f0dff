# TVM's virtual machine calls the kernels, on TVM's threads.
base: O3
vm: bytecode
