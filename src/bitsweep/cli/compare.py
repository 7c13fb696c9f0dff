"""bitsweep compare."""

from argparse import Namespace

from bitsweep.report.compare import compare
from bitsweep.report.history import read_summary
from bitsweep.support.errors import BitsweepError


def main(options: Namespace) -> int:
    if not 0 <= options.tolerance < 1:
        raise BitsweepError("--tolerance is a share from 0 to 1, such as 0.1.")
    result = compare(read_summary(options.old), read_summary(options.new), options.tolerance)
    for text in result.remarks:
        print(f"note: {text}")
    for text in result.regressions:
        print(f"REGRESSION: {text}")
    print(f"rows compared: {result.compared}; regressions: {len(result.regressions)}")
    return int(bool(result.regressions))
