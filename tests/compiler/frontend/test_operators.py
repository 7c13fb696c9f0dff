"""The onnx package's operator tests: each case passes or is refused by name, as it is stored."""

import pytest

from helpers.operators import OPERATORS, cases_of, expected_outcomes, is_expected, outcome

ONCE_WRONG = ("AveragePool", "Cast", "ConvTranspose", "Dropout", "Pad", "Pow", "Resize")
"""All of their cases run here. benchmarks/operators.py runs all of every operator's."""


@pytest.mark.parametrize("operator", OPERATORS)
def test_each_case_has_its_stored_outcome(operator):
    cases = cases_of(operator)
    assert any(case.name in expected_outcomes() for case in cases)
    step = 1 if operator in ONCE_WRONG else len(cases) // 3 + 1
    surprises = {}
    for index, case in enumerate(cases):
        # Linking a library for the bare runtime is slow, so only the first case gets one.
        kind, detail = outcome(case, as_library=not index, imports_only=bool(index % step))
        if not is_expected(case, kind):
            surprises[case.name] = kind, detail
    assert not surprises, "If that is meant, run benchmarks/operators.py --store"
