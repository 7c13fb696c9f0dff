"""GPT-2 written straight into ONNX, with the tensor names that `Decoder` gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir import Value
from onnxscript import TapeBuilder

from bitsweep.graph.normal_form import OPSET
from bitsweep.graph.reading import FreshNames
from bitsweep.graph.rewriting import Builder, Operand
from bitsweep.models.settings import Input
from bitsweep.results.decoder import DECODER_KEY, POSITIONS, Decoder
from bitsweep.results.model import BATCH_AXIS

_MASKED = -1e9


def gpt2_graph(module: Any, inputs: Mapping[str, Input]) -> onnx.ModelProto | None:
    """None unless the module is transformers' GPT-2 language model, in its usual form."""
    network: Any = getattr(module, "network", None)
    if type(network).__name__ != "GPT2LMHeadModel":
        return None
    config, length = network.config, inputs["input_ids"].shape[1]
    is_usual = config.scale_attn_weights and not config.scale_attn_by_inverse_layer_idx
    if not is_usual or config.activation_function != "gelu_new" or length > config.n_positions:
        return None
    tape, tokens = TapeBuilder(), ir.val("input_ids", ir.DataType.INT64, [BATCH_AXIS, length])
    builder = Builder(tape, FreshNames(onnx.GraphProto()), "gpt2", {})
    logits = _Writer(builder, network, length).write(tokens)
    logits.dtype = ir.DataType.FLOAT
    graph = ir.Graph(
        [tokens],
        [logits],
        nodes=tape.nodes,
        initializers=tape.initializers,
        opset_imports={"": OPSET},
        name="gpt2",
    )
    model = ir.serde.serialize_model(ir.Model(graph, ir_version=10))
    decoder = Decoder(
        layers=config.n_layer,
        heads=config.n_head,
        width=config.n_embd,
        positions=config.n_positions,
        vocabulary=config.vocab_size,
        end_token=config.eos_token_id,
    )
    helper.set_model_props(model, {DECODER_KEY: decoder.model_dump_json()})
    return model


class _Writer:
    def __init__(self, builder: Builder, network: Any, length: int) -> None:
        self._builder, self._config, self._length = builder, network.config, length
        self._weights = {
            name.removeprefix("transformer."): tensor.numpy()
            for name, tensor in network.state_dict().items()
        }
        self._mask = builder.constant(np.triu(np.full((length, length), _MASKED, "f4"), 1), "mask")

    def _op(self, operator: str, name: str, *inputs: Operand, **attributes: Any) -> Value:
        self._builder.name = name
        return self._builder(operator, *inputs, **attributes)

    def write(self, tokens: Value) -> Value:
        op, weights = self._op, self._weights
        x = op("Gather", "tokens", weights["wte.weight"], tokens)
        # The whole table is needed later, so its rows are picked by something that is not folded.
        places = op(
            "Add", POSITIONS, op("Min", "zeros", tokens, np.array(0)), np.arange(self._length)
        )
        x = op("Add", "embedded", x, op("Gather", "positions", weights["wpe.weight"], places))
        for index in range(self._config.n_layer):
            block = f"h.{index}"
            mixed = self._attention(
                index, self._dense(f"{block}.attn.c_attn", self._norm(f"{block}.ln_1", x))
            )
            x = op("Add", f"{block}.attended", x, self._dense(f"{block}.attn.c_proj", mixed))
            wide = self._dense(f"{block}.mlp.c_fc", self._norm(f"{block}.ln_2", x))
            active = op("Gelu", f"{block}.gelu", wide, approximate="tanh")
            x = op("Add", f"{block}.output", x, self._dense(f"{block}.mlp.c_proj", active))
        return op("MatMul", "logits", self._norm("ln_f", x), weights["lm_head.weight"].T)

    def _norm(self, name: str, x: Value) -> Value:
        gain, shift = (self._weights[f"{name}.{part}"] for part in ("weight", "bias"))
        epsilon = self._config.layer_norm_epsilon
        return self._op("LayerNormalization", name, x, gain, shift, epsilon=epsilon)

    def _dense(self, name: str, x: Value) -> Value:
        product = self._op("MatMul", f"{name}.product", x, self._weights[f"{name}.weight"])
        return self._op("Add", name, product, self._weights[f"{name}.bias"])

    def _attention(self, index: int, projected: Value) -> Value:
        width, heads, length = self._config.n_embd, self._config.n_head, self._length

        def op(operator: str, *inputs: Operand, **attributes: Any) -> Value:
            return self._op(operator, f"h.{index}.attn.{operator}", *inputs, **attributes)

        def part(number: int, order: list[int]) -> Value:
            own = op("Slice", projected, *np.array([[number * width], [(number + 1) * width], [2]]))
            by_head = op("Reshape", own, np.array([-1, length, heads, width // heads]))
            return op("Transpose", by_head, perm=order)

        scores = op("MatMul", part(0, [0, 2, 1, 3]), part(1, [0, 2, 3, 1]))
        scaled = op("Mul", scores, np.array((width // heads) ** -0.5, np.float32))
        shares = op("Softmax", op("Add", scaled, self._mask))
        mixed = op("Transpose", op("MatMul", shares, part(2, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return self._op("Reshape", f"h.{index}.attn.mixed", mixed, np.array([-1, length, width]))
