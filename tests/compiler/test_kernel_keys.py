"""The keys under which tuning records are stored."""

from dataclasses import fields, replace

import pytest

from bitsweep.compiler.ir.calls import KernelCall
from bitsweep.compiler.ir.kernel import Conv, Kernel, Window
from bitsweep.compiler.ir.layout import Layout
from bitsweep.compiler.ir.operands import SourceFormat, Storage, SumFormat, WeightFormat

EVERY_FIELD = Conv(
    Window((3, 3)),
    groups=2,
    source=SourceFormat("float16", rounds_blocks=True, bits=2, lowest=1),
    weights=WeightFormat("int8", Storage("integer", 4, group=32)),
    sums=SumFormat(26, pairs_fit=True, has_small_factors=True, fixed_point=True),
)


def key_of(conv):
    layout = Layout(1, 32, 4, 4)
    return KernelCall(Kernel(conv, layout, layout), ()).key


def test_a_key_is_the_one_that_stored_records_have():
    assert key_of(EVERY_FIELD) == "conv3x3s1_32to32_4x4_cf95fc04d162"


@pytest.mark.parametrize("operand", ["source", "weights", "sums"])
def test_every_field_of_a_format_changes_the_key(operand):
    stated = getattr(EVERY_FIELD, operand)
    for field in fields(stated):
        usual = replace(stated, **{field.name: field.default})
        assert key_of(replace(EVERY_FIELD, **{operand: usual})) != key_of(EVERY_FIELD), field.name
