# TVM's virtual machine calls the kernels, from a program that is compiled.
base: O3
vm: compiled
