"""The way out for a row that loses too much: which layers to leave in float, and the command."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from bitsweep.report.cells import listed
from bitsweep.report.criteria import is_accurate, tolerated_noise, verdict_text
from bitsweep.report.groups import Group, speed
from bitsweep.results.summary import FloatLayers, LayerShare, SummaryRow
from bitsweep.sweep.config.float_layers import command_with, pattern_for
from bitsweep.tasks.settings import Limits

_MARGIN = 0.5
"""The loss is only roughly proportional to the noise, so aim at this much of what is allowed."""
_MOST, _FEW = 0.5, 0.25
"""The most layers to leave in float, as shares: to keep the limit, and merely to try."""
_DOMINANT = 80
"""Percent of the noise. A few layers that make so much are worth a try, though more may follow."""
_NAMED = 6


@dataclass(frozen=True)
class Remedy:
    """There is no `command` if most layers would have to be left in float."""

    row: SummaryRow
    text: str
    command: str | None = None
    is_likely: bool = False


def best_remedy(group: Group, limits: Limits, best: SummaryRow | None) -> Remedy | None:
    """One for the group: that which promises the fastest row within the limit."""

    def promise(remedy: Remedy) -> tuple[bool, bool, float]:
        pace = speed(remedy.row)[1] if remedy.row.latency_median_ms else 0
        gains = not best or pace > speed(best)[1]
        return gains and bool(remedy.command), remedy.is_likely, pace

    remedies = [found for row in _failing(group, limits) if (found := _remedy_for(row, limits))]
    return max(remedies, key=promise, default=None)


def _failing(group: Group, limits: Limits) -> Iterator[SummaryRow]:
    """For each precision that no row has made accurate, the row with the most layers in float."""
    scored = [row for row in (*group.timed, *group.rows) if row.details and row.images]
    for name in dict.fromkeys(map(_precision, scored)):
        alike = [row for row in scored if _precision(row) == name]
        # A mixed precision chooses its own widths, under mixed.limit.
        if not any(is_accurate(row, limits) or row.search for row in alike):
            yield max(alike, key=lambda row: len(_in_float(row)))


def _precision(row: SummaryRow) -> str:
    return row.float_layers.precision if row.float_layers else row.precision


def _in_float(row: SummaryRow) -> tuple[str, ...]:
    return row.float_layers.layers if row.float_layers else ()


def _pattern(layer: LayerShare) -> str:
    return pattern_for(layer.name or layer.layer)


def _remedy_for(row: SummaryRow, limits: Limits) -> Remedy | None:
    kept, tolerated = _in_float(row), tolerated_noise(row, limits)
    layers = [layer for layer in row.details.layers if layer.share > 0] if row.details else []
    layers = [layer for layer in layers if _pattern(layer) not in kept]
    if not row.details or not layers or tolerated is None:
        return None
    # Older summaries kept only the noisiest few, and did not count the rest.
    total = row.details.rounded + len(kept) if row.details.rounded else 2 * len(layers)
    most, few = (max(int(share * total), 1) - len(kept) for share in (_MOST, _FEW))
    for wanted, room, is_likely in (
        (100 * (1 - _MARGIN * tolerated), most, True),
        (100 * (1 - tolerated), most, False),
        (_DOMINANT, few, False),
    ):
        if chosen := _fewest(layers[: max(room, 0)], wanted):
            return _leaving_in_float(row, chosen, is_likely, verdict_text(row, limits))
    return Remedy(
        row,
        f"The noise of {row.precision} is spread over many layers, led by {_named(layers[:3])}, "
        "so most of them would have to stay in float. Add a wider precision to `precisions`, or "
        "`mixed`, which gives each layer its own width.",
    )


def _fewest(layers: Sequence[LayerShare], percent: float) -> Sequence[LayerShare]:
    """The first ones, as many as make this much of the noise; none if all together do not."""
    sums = accumulate(layer.share for layer in layers)
    return layers[: next((count for count, made in enumerate(sums, 1) if made >= percent), 0)]


def _leaving_in_float(
    row: SummaryRow, layers: Sequence[LayerShare], is_likely: bool, verdict: str
) -> Remedy:
    kept, precision = _in_float(row), _precision(row)
    patterns = (*kept, *map(_pattern, layers))
    entry = FloatLayers(model=row.model, precision=precision, layers=patterns)
    others = [
        other
        for other in row.sweep_float_layers
        if (other.model, other.precision) != (row.model, precision)
    ]
    subject, them = ("layer", "it") if len(layers) == 1 else ("layers", "them")
    outlook = "should keep the limit" if is_likely else "may be enough, or else shows what is left"
    text = (
        f"{row.precision} {verdict}. The {subject} at fault, by share of the noise at the "
        f"output: {_named(layers)}. This command adds the row {entry.name}, which leaves {them} "
        f"in float{' too' if kept else ''} and {outlook}:"
    )
    return Remedy(row, text, command_with(row.command, [*others, entry]), is_likely)


def _named(layers: Sequence[LayerShare]) -> str:
    def named(layer: LayerShare) -> str:
        name = f"{layer.name}, " if layer.name not in (None, layer.layer) else ""
        return f"{layer.layer} ({name}{layer.share:.3g}%)"

    return listed(list(map(named, layers)), _NAMED)
