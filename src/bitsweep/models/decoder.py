"""What marks an exported language model as one that can be compiled with a key-value cache."""

from __future__ import annotations

import onnx

from bitsweep.settings import Settings

DECODER_KEY = "bitsweep.decoder"
TOKENS, POSITIONS = "token_embedding", "position_embedding"
"""The Gather nodes that read the two tables."""
ATTENTION = "attention."
"""With the layer's number, starts the name of every node between its projections."""


class Decoder(Settings):
    layers: int
    heads: int
    width: int
    positions: int
    end_token: int | None = None

    @staticmethod
    def of(model: onnx.ModelProto) -> Decoder | None:
        described = (each.value for each in model.metadata_props if each.key == DECODER_KEY)
        return next(map(Decoder.model_validate_json, described), None)
