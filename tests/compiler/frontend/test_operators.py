"""The onnx package's operator tests: each case passes or is refused by name."""

import pytest

from helpers.operators import OPERATORS, cases_of, outcome

ONCE_WRONG = ("AveragePool", "Cast", "ConvTranspose", "Dropout", "Pad", "Pow", "Resize")
"""All of their cases run here. benchmarks/operators.py runs all of every operator's."""


@pytest.mark.parametrize("operator", OPERATORS)
def test_no_case_gives_a_wrong_number(operator):
    cases = cases_of(operator)
    chosen = cases if operator in ONCE_WRONG else cases[:: len(cases) // 3 + 1]
    # Linking a library for the bare runtime is slow, so only the first case gets one.
    outcomes = {case.name: outcome(case, as_library=not i) for i, case in enumerate(chosen)}
    assert outcomes and not {
        name: each for name, each in outcomes.items() if each[0] not in ("passed", "refused")
    }
    # A layer norm's cases all ask for its statistics too.
    assert operator == "LayerNormalization" or ("passed", "") in outcomes.values()
