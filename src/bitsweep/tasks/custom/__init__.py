"""A task that the user writes, as a subclass of `bitsweep.Task`."""
