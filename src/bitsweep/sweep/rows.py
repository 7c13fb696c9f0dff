"""One line of the summary, and the files that lead to it."""

from pydantic import ConfigDict

from bitsweep.quantize.settings import Family
from bitsweep.results.summary import RowName
from bitsweep.sweep.workflow import paths

OWN_RUNTIME = "tvm"
TORCH_RUNTIMES = ("torch", "inductor")
LLAMACPP = "llamacpp"
_YARDSTICK = "onnxruntime"
_FURTHER_OUTPUTS = {
    **{
        paths.ORIGINAL.for_baseline(name): (paths.ORIGINAL_RESULT.replace("{baseline}", name),)
        for name in ("onnxruntime", "openvino")
    },
    paths.GGUF: (paths.GGUF_RESULT,),
    paths.COMPILE: (paths.COMPILE_RESULT,),
    paths.QUANTIZE: (paths.LAYER_TABLE,),
    paths.QUANTIZE_MIXED: (paths.MIXED_LAYER_TABLE, paths.MIXED_SEARCH),
}


class Row(RowName):
    """`unsupported` says why it cannot exist; `is_file`, that the model is a user's ONNX file."""

    model_config = ConfigDict(frozen=True)

    is_quantized: bool = False
    family: Family = "int8"
    reconstructs: bool = False
    is_tuned: bool = False
    is_host: bool = True
    is_file: bool = False
    unsupported: str | None = None

    @property
    def is_baseline(self) -> bool:
        return self.runtime != OWN_RUNTIME

    def path(self, pattern: str) -> str:
        tree, variant = ("baselines", self.runtime) if self.is_baseline else ("runs", self.passes)
        return pattern.format(tree=tree, variant=variant, **vars(self))

    @property
    def runner(self) -> str:
        """The runtime, with the setting that it needs for the precision."""
        is_bfloat = (self.runtime, self.family) == ("openvino", "bf16")
        return "openvino-bf16" if is_bfloat else self.runtime

    def _quantizing(self) -> paths.Step | None:
        if not self.is_quantized or self.runner != self.runtime or self.runtime == LLAMACPP:
            return None
        if (self.runtime, self.family) == ("onnxruntime", "int8"):
            return paths.QUANTIZE_BASELINE
        return paths.QUANTIZE_MIXED if self.family == "mixed" else paths.QUANTIZE

    def _originals(self) -> list[paths.Step]:
        """The user's file for the yardstick, and last for the row's own runtime if it runs that."""
        own = [self.runtime] * (self.is_baseline and not self._quantizing())
        runtimes = dict.fromkeys([_YARDSTICK, *own]) if self.is_file else {}
        return list(map(paths.ORIGINAL.for_baseline, runtimes))

    def steps(self) -> list[paths.Step]:
        """Each comes after those that it needs."""
        steps = [paths.EXPORT, paths.PROBE, paths.CHECK]
        if quantize := self._quantizing():
            steps += [paths.CALIBRATION, quantize]
        if not self.is_baseline:
            steps += [*[paths.TUNE] * self.is_tuned, paths.COMPILE, paths.VERIFY, paths.PROFILE]
        elif self.runtime in TORCH_RUNTIMES:
            steps.append(paths.EXPORT_TORCH)
        elif self.runtime == LLAMACPP:
            if self.is_quantized:
                steps.append(paths.CALIBRATION)
            steps.append(paths.GGUF)
        steps += self._originals()
        return [*steps, paths.LATENCY, paths.EVALUATION, paths.REFERENCE, paths.ACCURACY]

    def files(self, step: paths.Step) -> list[str]:
        """The step's output, or nothing if the row does without the step."""
        return [self.path(step.output)] if step in self.steps() else []

    def source_onnx(self) -> str:
        return self.path((self._quantizing() or paths.EXPORT).output)

    def artifact_file(self) -> str:
        built = self.files(paths.COMPILE) + self.files(paths.EXPORT_TORCH) + self.files(paths.GGUF)
        if not built and self.is_file and not self._quantizing():
            return self.path(self._originals()[-1].output)
        return built[0] if built else self.source_onnx()

    def yardstick_file(self) -> str:
        """What ONNX Runtime runs in turns with the row, for its speedup."""
        return self.path([*self._originals(), paths.EXPORT][0].output)

    def original_results(self) -> list[str]:
        return [self.path(each) for step in self._originals() for each in _FURTHER_OUTPUTS[step]]

    def results(self) -> list[str]:
        """Every step's output: Snakemake would not notice one that a failure left missing."""
        if self.unsupported:
            return []
        outputs = ((step.output, *_FURTHER_OUTPUTS.get(step, ())) for step in self.steps())
        return [self.path(pattern) for each in outputs for pattern in each]
