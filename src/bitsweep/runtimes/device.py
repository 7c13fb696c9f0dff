"""One handle on this CPU, this machine's GPU, or a device behind TVM RPC."""

import hashlib
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tvm
import tvm_ffi
from filelock import FileLock
from tvm import rpc

from bitsweep.results.target import ProbedTarget
from bitsweep.runtimes.cuda.discovery import FoundGpu, local_gpu
from bitsweep.runtimes.modelled_tiles import model_tiles
from bitsweep.support.errors import BitsweepError
from bitsweep.support.files import cache_folder
from bitsweep.support.steplog import last_line, log, terminal
from bitsweep.support.watchdog import time_limit
from bitsweep.targets.settings import Rpc

_ALL_CORES = 1
_CONNECTIONS = 3
_BLOB_SYMBOL = b"__tvm_ffi__library_bin"
_SECONDS_BETWEEN_TRIES = 1.0
_Result = TypeVar("_Result")


def use_threads(threads: int) -> None:
    """TVM sizes its pool once, so this must come before the process's first kernel."""
    os.environ["TVM_NUM_THREADS"] = str(threads)
    # TVM would pin its threads to the first CPUs, whichever ones the process was given.
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    tvm.get_global_func("runtime.config_threadpool")(_ALL_CORES, threads)


def _spelled_for_its_file(path: Path) -> str:
    """The loader hands back what it once loaded by the same name, though that file was replaced.

    So the name holds the inode's number, in binary digits that do not change where it leads.
    """
    digits = "".join("./" if digit == "1" else "/" for digit in f"{path.stat().st_ino:b}")
    return f"{path.parent}/{digits}{path.name}"


class Device:
    def __init__(self, probed: ProbedTarget | None = None, session: Any = None) -> None:
        self.probed, self._session = probed or ProbedTarget(), session
        if self.probed.emulates_tiles:
            model_tiles()
        self._uploads: list[tuple[int, Path]] = []
        self._scratch = tempfile.TemporaryDirectory() if session else None
        # A CUDA library copies its inputs and outputs itself.
        self.handle = (session or tvm).cpu()

    @property
    def is_this_cpu(self) -> bool:
        return self.probed.is_this_cpu

    def gpu(self) -> FoundGpu | None:
        if not self._session:
            return local_gpu()
        with suppress(RuntimeError):
            # That is raised if the server's TVM could not load CUDA's libraries.
            if (remote := self._session.cuda()).exist:
                return FoundGpu(remote.device_name, "sm_" + remote.compute_version.replace(".", ""))
        return None

    def use_threads(self, threads: int) -> None:
        if not self._session:
            return use_threads(threads)
        self._session.get_function("runtime.config_threadpool")(_ALL_CORES, threads)
        running = self._session.get_function("runtime.NumThreads")()
        if running != threads:
            raise BitsweepError(
                f"The RPC server runs {running} threads, not {threads}. Start it with "
                f"TVM_NUM_THREADS={threads}, or set the target's `threads` to {running}."
            )

    def most_threads(self) -> int:
        return int(self._session.get_function("runtime.NumThreads")())

    def tensor(self, array: np.ndarray) -> tvm.runtime.Tensor:
        with time_limit():
            return tvm.runtime.tensor(array, self.handle)

    def load(self, path: Path) -> Any:
        if not self._session:
            return tvm_ffi.load_module(_spelled_for_its_file(path.resolve()))
        # The server's loader would hand back an earlier library of the same name.
        name = f"library{len(self._uploads)}.so"
        with time_limit():
            self._session.upload(str(path), name)
            module = self._session.load_module(name)
            self._session.remove(name)
        self._uploads.append((id(module), path))
        return module

    def install(self, built: Any) -> Any:
        """What was built in this process, as a module that runs on the device."""
        if not self._session:
            return built.jit() if isinstance(built, tvm.runtime.Executable) else built
        built.export_library(str(path := self._scratch_file()), cc=self.probed.linker)
        return self.load(path)

    def _scratch_file(self) -> Path:
        return Path(self._scratch.name if self._scratch else "", f"{len(self._uploads)}.so")

    def kernels_of(self, library: Any) -> Any | None:
        """The module that holds a model's kernels, where it can be reached."""
        if not self._session:
            return library.imports[0] if library.imports else None
        # RPC shows only the outermost module. Without its blob, a library is just its functions.
        whole = dict(self._uploads)[id(library)].read_bytes()
        (path := self._scratch_file()).write_bytes(
            whole.replace(_BLOB_SYMBOL, _BLOB_SYMBOL.upper())
        )
        return self.load(path)

    def timer(self, module: Any, name: str) -> Callable[..., float]:
        """Calls a function and gives its seconds, by the device's clock, once it has finished."""
        if not self.is_this_cpu:
            evaluate = module.time_evaluator(name, self.handle, number=1, repeat=1)
            return lambda *arguments: float(evaluate(*arguments).mean)
        function = module.get_function(name, query_imports=True)

        def seconds(*arguments: Any) -> float:
            started = time.perf_counter()
            function(*arguments)
            return time.perf_counter() - started

        return seconds


def on_device(probed: ProbedTarget, work: Callable[[Device], _Result]) -> _Result:
    """One job has a device at a time. If its connection breaks, the work starts again."""
    with ExitStack() as stack:
        if probed.rpc or (probed.cuda and not probed.emulates_gpu):
            name = hashlib.sha256(str(probed.rpc or socket.gethostname()).encode()).hexdigest()[:16]
            stack.enter_context(FileLock(cache_folder() / "locks" / name))
        return _over_rpc(probed, probed.rpc, work) if probed.rpc else work(Device(probed))


def _over_rpc(probed: ProbedTarget, server: Rpc, work: Callable[[Device], _Result]) -> _Result:
    for attempt in range(_CONNECTIONS):
        session = _connect(server, was_lost=attempt > 0)
        try:
            return work(Device(probed, session))
        except BitsweepError:
            raise
        except Exception:
            if _answers(session):
                raise
            log.info("the connection broke", exc_info=True)
            terminal.warning("lost the connection to %s; connecting again", server)
    raise BitsweepError(
        f"The connection to {server} broke {_CONNECTIONS} times in this step. Look in the RPC "
        "server's output for a crash or a lack of memory."
    )


def _answers(session: Any) -> bool:
    try:
        with time_limit():
            session.get_function("runtime.NumThreads")()
    except Exception:  # noqa: BLE001 (TVM's errors have no common type)
        return False
    return True


def _connect(server: Rpc, was_lost: bool) -> Any:
    deadline = time.monotonic() + server.patience
    while True:
        try:
            with time_limit(server.patience):
                if server.key:
                    return rpc.connect_tracker(server.host, server.port).request(
                        server.key, max_retry=1
                    )
                return rpc.connect(server.host, server.port)
        except Exception as error:
            if time.monotonic() >= deadline:
                log.info("cannot connect: %s", last_line(error))
                problem = "stopped answering midway" if was_lost else "does not answer"
                raise BitsweepError(
                    f"The RPC server at {server} {problem}. Start it, and run the same command "
                    "again."
                ) from error
        time.sleep(_SECONDS_BETWEEN_TRIES)
