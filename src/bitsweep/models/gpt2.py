"""GPT-2 written straight into ONNX, with the tensor names that `Decoder` gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from bitsweep.models.decoder import DECODER_KEY, PLACES, Decoder
from bitsweep.models.editing import GraphEditor
from bitsweep.models.info import BATCH_AXIS
from bitsweep.models.normal_form import OPSET
from bitsweep.settings import Input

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
    graph = onnx.GraphProto(name="gpt2")
    graph.input.append(
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, [BATCH_AXIS, length])
    )
    logits = _Writer(graph, network, length).write()
    graph.output.append(helper.make_tensor_value_info(logits, TensorProto.FLOAT, None))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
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
    def __init__(self, graph: onnx.GraphProto, network: Any, length: int) -> None:
        self._editor, self._config, self._length = GraphEditor(graph), network.config, length
        self._weights = {
            name.removeprefix("transformer."): tensor.numpy()
            for name, tensor in network.state_dict().items()
        }
        self._mask = self._editor.constant(
            "mask", np.triu(np.full((length, length), _MASKED, np.float32), 1)
        )

    def _op(self, operator: str, name: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        names = [
            each if isinstance(each, str) else self._editor.constant(f"{name}.constant", each)
            for each in inputs
        ]
        return self._editor.node(operator, names, name, **attributes)

    def write(self) -> str:
        op, weights = self._op, self._weights
        x = op("Gather", "tokens", weights["wte.weight"], "input_ids")
        # The whole table is needed later, so its rows are picked by something that is not folded.
        places = op(
            "Add", PLACES, op("Min", "zeros", "input_ids", np.array(0)), np.arange(self._length)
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
        logits = op("MatMul", "logits", self._norm("ln_f", x), weights["lm_head.weight"].T)
        self._editor.finish()
        return logits

    def _norm(self, name: str, x: str) -> str:
        gain, shift = (self._weights[f"{name}.{part}"] for part in ("weight", "bias"))
        epsilon = self._config.layer_norm_epsilon
        return self._op("LayerNormalization", name, x, gain, shift, epsilon=epsilon)

    def _dense(self, name: str, x: str) -> str:
        product = self._op("MatMul", f"{name}.product", x, self._weights[f"{name}.weight"])
        return self._op("Add", name, product, self._weights[f"{name}.bias"])

    def _attention(self, index: int, projected: str) -> str:
        width, heads, length = self._config.n_embd, self._config.n_head, self._length

        def op(operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
            return self._op(operator, f"h.{index}.attn.{operator}", *inputs, **attributes)

        def part(number: int, order: list[int]) -> str:
            own = op("Slice", projected, *np.array([[number * width], [(number + 1) * width], [2]]))
            by_head = op("Reshape", own, np.array([-1, length, heads, width // heads]))
            return op("Transpose", by_head, perm=order)

        scores = op("MatMul", part(0, [0, 2, 1, 3]), part(1, [0, 2, 3, 1]))
        scaled = op("Mul", scores, np.array((width // heads) ** -0.5, np.float32))
        shares = op("Softmax", op("Add", scaled, self._mask))
        mixed = op("Transpose", op("MatMul", shares, part(2, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        return self._op("Reshape", f"h.{index}.attn.mixed", mixed, np.array([-1, length, width]))
