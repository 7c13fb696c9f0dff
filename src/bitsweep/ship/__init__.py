"""What `bitsweep export` writes: a compiled run as a library that a C program can use."""
