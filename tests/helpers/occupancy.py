"""How many threads a model's kernels leave idle, by the count of their tasks. Nothing is run."""

from typing import NamedTuple

from bitsweep.compiler.emit.native.launcher import ALIGNMENT, CpuLauncher
from bitsweep.compiler.emit.wrappers import dimensions_of
from bitsweep.compiler.pipeline import lower_to_calls
from bitsweep.program.planner import plan_program
from bitsweep.program.weights import WeightStore
from bitsweep.results.program import evaluate

NOTABLE_WORK, MOST_IDLE = 0.02, 0.2


class Occupancy(NamedTuple):
    """`work` is the kernel's share of the model's operations, in all its calls."""

    kernel: str
    work: float
    tasks: int
    idle: float

    @property
    def is_poor(self):
        return self.work > NOTABLE_WORK and self.idle > MOST_IDLE + 1e-9


def idle_share(tasks, threads):
    """Equal tasks run in waves, and the last wave may not be full."""
    return 1 - tasks / (-(-tasks // threads) * threads)


def occupancies(module, context):
    """A kernel's last parallel loop counts. Any before it only prepare its source."""
    calls = lower_to_calls(module, context)
    main = plan_program(calls, dimensions_of, WeightStore(ALIGNMENT), CpuLauncher(calls)).main
    steps = {step.function: step for step in main.steps if step.function in context.work}
    operations = {name: context.work[name].operations * context.work[name].calls for name in steps}
    found = []
    for name, step in steps.items():
        tasks = evaluate(step.loops[-1], main.usual_dimensions) if step.loops else 1
        work, idle = operations[name] / sum(operations.values()), idle_share(tasks, context.threads)
        found.append(Occupancy(name, work, tasks, idle))
    return found
