"""What marks an exported language model as one that can be compiled with a key-value cache."""

from __future__ import annotations

from typing import TYPE_CHECKING

from bitsweep.support.settings import Settings

if TYPE_CHECKING:
    import onnx

DECODER_KEY = "bitsweep.decoder"
POSITIONS = "places"
"""The tensor of each token's position."""
_POSITIONS_TOGETHER = 32


class Decoder(Settings):
    layers: int
    heads: int
    width: int
    positions: int
    vocabulary: int
    end_token: int | None = None

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def cache_shape(self) -> tuple[int, int, int, int, int]:
        capacity = self.positions + -self.positions % _POSITIONS_TOGETHER
        return self.layers, 2, self.heads, capacity, self.head_size

    def projected(self, layer: int) -> str:
        """The tensor of queries, keys and values that a layer's attention reads."""
        return f"h.{layer}.attn.c_attn"

    def mixed(self, layer: int) -> str:
        """The tensor that it gives."""
        return f"h.{layer}.attn.mixed"

    @property
    def final(self) -> str:
        return f"h.{self.layers - 1}.output"

    @staticmethod
    def of(model: onnx.ModelProto) -> Decoder | None:
        described = (each.value for each in model.metadata_props if each.key == DECODER_KEY)
        return next(map(Decoder.model_validate_json, described), None)
