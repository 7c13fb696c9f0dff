"""Runs blocks in torch, in float or as a quantized file defines them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from bitsweep.quantize.activations.walk import Block, Step
from bitsweep.quantize.bit_config import BitConfigs
from bitsweep.quantize.methods.reconstruction.blocks import Network
from bitsweep.quantize.methods.reconstruction.learned import LearnedLayer, LearnedStep
from bitsweep.quantize.methods.reconstruction.operators import results_of
from bitsweep.quantize.state import QuantizedParameters, QuantizerState
from bitsweep.targets.hardware import cpu_flags

Values = Mapping[str, Tensor]
"""By tensor, with a first axis of samples."""


class Simulation:
    """The float model. With `is_coarse`, layers multiply in bfloat16 where that is faster."""

    def __init__(self, network: Network) -> None:
        self.network, self.is_coarse = network, False
        self._constant = cache(lambda name: self._tensor(network.constants[name]))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.network.device)

    def run(self, block: Block, values: Values) -> dict[str, Tensor]:
        given = [values[name] for name in block.inputs]
        if all(step.form for step in block.steps):
            # The graph's shapes are those of one sample.
            results = torch.vmap(lambda *one: self._run(block, one))(*given)
        else:
            by_sample = [self._run(block, one) for one in zip(*given, strict=True)]
            results = list(map(torch.stack, zip(*by_sample, strict=True)))
        return dict(zip(block.outputs, results, strict=True))

    def _run(self, block: Block, inputs: Sequence[Tensor]) -> list[Tensor]:
        values, stored = dict(zip(block.inputs, inputs, strict=True)), dict[str, Tensor]()
        for step in block.steps:
            for name in values.keys() & step.reads - stored.keys():
                stored[name] = self._stored(name, values[name])
            given = self._operands(step, [stored.get(name) for name in step.reads])
            values.update(zip(step.writes, self._results(step, given), strict=True))
        return [values[name] for name in block.outputs]

    def _results(self, step: Step, given: Sequence[Tensor]) -> list[Tensor]:
        if not step.form:
            arrays = (tensor.detach().cpu().numpy() for tensor in given)
            return list(map(self._tensor, self.network.runner(step.node, arrays)))
        if step.layer and self.is_coarse and _has_fast_bfloat(self.network.device):
            return [step.form(*(tensor.bfloat16() for tensor in given)).float()]
        return results_of(step.form, given)

    def _stored(self, name: str, value: Tensor) -> Tensor:
        return value

    def _operands(self, step: Step, given: list[Tensor | None]) -> list[Tensor]:
        pairs = zip(step.reads, given, strict=True)
        return [self._constant(name) if tensor is None else tensor for name, tensor in pairs]


class QuantizedSimulation(Simulation):
    """Of some blocks. Their layers can be learned, and the steps that are not yet `settled`."""

    def __init__(
        self,
        network: Network,
        state: QuantizerState,
        configs: BitConfigs,
        start: QuantizedParameters,
        blocks: Sequence[Block],
        settled: Collection[str] = (),
    ) -> None:
        super().__init__(network)
        self._start, self._range_of, device = start, state.placement.ranges, network.device
        self.layers = {
            x.name: LearnedLayer(
                start.layers[x.name],
                state.settings(x, configs[x.name]),
                state.mean_patch(x) if x.has_patches else None,
                device,
            )
            for block in blocks
            for x in block.layers
            if x.name in start.layers
        }
        learned = (start.layers[name].layer for name in self.layers)
        self._biased = {x.output: x.name for x in learned if x.bias is not None}
        self._biases: dict[str, Tensor | None] = {}
        read = (name for block in blocks for step in block.steps for name in step.reads)
        rounded = [name for name in dict.fromkeys(read) if name in start.activations]
        self._steps = {self._range_of[name]: LearnedStep(device) for name in rounded}
        self.steps = {name: step for name, step in self._steps.items() if name not in settled}
        channel_scales = {name: start.activations[name].channel_scale for name in rounded}
        self._channel_scales = {
            name: self._tensor(x) for name, x in channel_scales.items() if x is not None
        }
        self._table = cache(lambda name: self._tensor(start.tables[name].real()[:, 0]))

    def _stored(self, name: str, value: Tensor) -> Tensor:
        if not (how := self._start.activations.get(name)):
            return value
        return self._steps[self._range_of[name]].apply(value, how, self._channel_scales.get(name))

    def _operands(self, step: Step, given: list[Tensor | None]) -> list[Tensor]:
        name = step.writes[0]
        if name in self._start.tables:
            given[0] = self._table(name)
        if name in self.layers:
            # A MatMul's bias waits for its Add.
            given[1], self._biases[name] = self.layers[name].operands()
        operands = super()._operands(step, given)
        if name not in self._biased or (bias := self._biases.pop(self._biased[name])) is None:
            return operands
        if step.layer:
            return [*operands[:2], bias]
        return [operands[step.reads.index(self._biased[name])], bias]

    @torch.no_grad()
    def measure_spreads(self, block: Block, given: Values) -> None:
        """Of the layers' results, by which their biases' steps are sized."""
        values = self.run(replace(block, outputs=[*block.outputs, *self.layers]), given)
        for name, layer in self.layers.items():
            layer.spread = values[name].std(correction=0)

    def result(self) -> QuantizedParameters:
        start, steps = self._start, self.steps
        activations = {
            name: step.result(how) if (step := steps.get(self._range_of[name])) else how
            for name, how in start.activations.items()
        }
        layers = start.layers | {name: layer.result() for name, layer in self.layers.items()}
        return replace(start, layers=layers, activations=activations)


@cache
def _has_fast_bfloat(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return "avx512_bf16" in cpu_flags()
