"""The hardware that a library is built for, and the programs that build it."""
