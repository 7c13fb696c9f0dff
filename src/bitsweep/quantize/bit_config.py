"""The bits of a layer's weights and activations."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class BitConfig:
    """What stays in float32 has no bits.

    The formats and methods are the precision's own, or those under this `pattern` in its `layers`.
    """

    weights: int | None
    activations: int | None
    pattern: str | None = None


FLOAT = BitConfig(None, None)
BitConfigs = Mapping[str, BitConfig]
"""By layer. It may also hold a rounded tensor or table, under its `tensor_key`."""


def tensor_key(name: str) -> str:
    """A tensor often has the name of the layer that writes it."""
    return f"{name}\0stored"
