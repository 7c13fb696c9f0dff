"""A row of a sweep up to its verify step, whose library may be compiled from another file."""

import tempfile
from pathlib import Path

import onnx

from bitsweep.compiler.emit.build import compile_model
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.verify import verify
from bitsweep.targets.cpu_features import resolve
from helpers.compiling import THREADS, bundled_plan
from helpers.data import export, inputs_for
from helpers.precisions import quantize
from helpers.stored import read_result, write_result

_CODE_CACHE = tempfile.TemporaryDirectory()
"""Every CPU row's. A CUDA test may have put a stand-in in nvcc's place."""


class Row:
    """`model` is a graph, or the two files of one that is exported."""

    def __init__(self, model, folder, precision=None, batch=1, target=None):
        self.folder, self.batch, self.library = folder, batch, folder / "model.so"
        self.float, self.info = model if isinstance(model, tuple) else export(model, folder)
        self.source, self.target = self.float, folder / "target.json"
        if precision:
            calibration = inputs_for(self.info, "calibration", count=8, pooled=True)
            self.source = folder / "quantized.onnx"
            onnx.save(quantize(self.float, calibration, precision), self.source)
        inputs_for(self.info, "check", count=4)
        host = {"llvm": resolve("host"), "threads": THREADS, "cpu_flags": []}
        write_result(self.target, {}, target or host)
        self._count = 0
        self._cache = None if target and target.get("cuda") else Path(_CODE_CACHE.name)

    def compile(self, model=None, passes="O3"):
        """Each library has a name of its own, as the loader would hand back an earlier one."""
        self._count += 1
        self.library, source = self.folder / f"model{self._count}.so", self.source
        if model:
            onnx.save(model, source := self.folder / "other.onnx")
        plan = bundled_plan(passes) if isinstance(passes, str) else passes
        files = self.library, self.folder / "compile.json"
        sources = source, self.info, self.target, None
        compile_model(*sources, plan, self.batch, *files, cache_folder=self._cache)
        return self

    def verify(self):
        files = self.float, self.source, self.info.with_name("check.json"), self.target
        result = self.folder / "verify.json"
        verify(Artifact("tvm", self.library, self.batch), *files, THREADS, result)
        return read_result(result)
