"""The onnx package's operator tests: each case passes or is refused by name."""

import pytest

from support.operators import OPERATORS, cases_of, outcome


@pytest.mark.parametrize("operator", OPERATORS)
def test_no_case_gives_a_wrong_number(operator):
    outcomes = {case.name: outcome(case) for case in cases_of(operator)}
    assert not {
        name: each for name, each in outcomes.items() if each[0] not in ("passed", "refused")
    }
    assert ("passed", "") in outcomes.values()
