"""A process with TVM's runtime only, as the steps that run a library have."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from pathlib import Path

from bitsweep.measure.artifact import Artifact
from bitsweep.runtimes.runner import without_compiler


@cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), without_compiler)


def in_runtime(function, *arguments):
    try:
        return _worker().submit(function, *arguments).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        raise


def _run(library, inputs):
    return Artifact("tvm", library, 1).open(1).run(list(inputs))


def run_compiled(compiled, *inputs):
    with tempfile.TemporaryDirectory() as folder:
        compiled.executable.export_library(str(library := Path(folder, "model.so")))
        return in_runtime(_run, library, inputs)
