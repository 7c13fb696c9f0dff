"""The key `latency`."""

from __future__ import annotations

from bitsweep.support.settings import Count, Seconds, Settings


class Latency(Settings):
    rounds: Count
    seconds: Seconds
