"""What `bitsweep export` writes: a compiled run as source that a C program can use."""
