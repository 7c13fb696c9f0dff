"""Stores of the CPU's tuning records."""

from bitsweep.compiler.backends.cpu.backend import Cpu
from bitsweep.compiler.backends.cpu.instruction_sets import PORTABLE
from bitsweep.tuning.records import RecordStore

cpu_choice = Cpu(PORTABLE, threads=1, block=16).stored_choice


def direct(pixels=1):
    return cpu_choice({"algorithm": "direct", "pixels": pixels})


def cpu_store(folder, conditions):
    return RecordStore(folder, conditions, cpu_choice)
