"""The key `latency`."""

from bitsweep.support.settings import Count, Seconds, Settings


class Latency(Settings):
    rounds: Count
    seconds: Seconds
