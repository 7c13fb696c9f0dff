"""The key `latency`."""

from bitsweep.support.settings import Count, Seconds, Settings

FEWEST_TELLING_ROUNDS = 5
"""With fewer, a disturbance cannot be told from chance."""


class Latency(Settings):
    """`rounds` and `seconds` are the least. Up to `most_seconds`, a wide interval gets more."""

    rounds: Count
    seconds: Seconds
    most_seconds: Seconds = 0
