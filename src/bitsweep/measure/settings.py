"""The key `latency`."""

from bitsweep.support.settings import Count, Seconds, Settings

FEWEST_TELLING_ROUNDS = 5
"""With fewer, a disturbance cannot be told from chance."""


class Latency(Settings):
    rounds: Count
    seconds: Seconds
