"""The way out for a row that loses too much: which layers to leave in float, and the command."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from bitsweep.report.cells import listed
from bitsweep.report.criteria import is_accurate, tolerated_noise, verdict_text
from bitsweep.report.groups import Group, speed
from bitsweep.results.summary import FloatLayers, LayerShare, Line
from bitsweep.sweep.config.float_layers import command_with, pattern_for
from bitsweep.tasks.settings import Limits

_MARGIN = 0.5
"""The loss is only roughly proportional to the noise, so aim at this much of what is allowed."""
_MOST, _FEW = 0.5, 0.25
"""Shares of the layers."""
_DOMINANT = 80
"""Percent of the noise. A few layers that make so much are worth a try, though more may follow."""
_NAMED = 6


@dataclass(frozen=True)
class Remedy:
    """There is no `command` if most layers would have to be left in float."""

    line: Line
    text: str
    command: str | None = None
    is_likely: bool = False


def best_remedy(group: Group, limits: Limits, best: Line | None) -> Remedy | None:
    """One for the group: that which promises the fastest row within the limit."""

    def promise(remedy: Remedy) -> tuple[bool, bool, float]:
        pace = speed(remedy.line)[1] if remedy.line.latency_median_ms else 0
        gains = not best or pace > speed(best)[1]
        return gains and bool(remedy.command), remedy.is_likely, pace

    remedies = [found for line in _failing(group, limits) if (found := _remedy_for(line, limits))]
    return max(remedies, key=promise, default=None)


def _failing(group: Group, limits: Limits) -> Iterator[Line]:
    """For each precision that no row has made accurate, the row with the most layers in float."""
    scored = [line for line in (*group.timed, *group.lines) if line.details and line.images]
    for name in dict.fromkeys(map(_precision, scored)):
        alike = [line for line in scored if _precision(line) == name]
        # A mixed precision chooses its own widths, under mixed.limit.
        if not any(is_accurate(line, limits) or line.search for line in alike):
            yield max(alike, key=lambda line: len(_in_float(line)))


def _precision(line: Line) -> str:
    return line.float_layers.precision if line.float_layers else line.precision


def _in_float(line: Line) -> tuple[str, ...]:
    return line.float_layers.layers if line.float_layers else ()


def _pattern(layer: LayerShare) -> str:
    return pattern_for(layer.name or layer.layer)


def _remedy_for(line: Line, limits: Limits) -> Remedy | None:
    kept, tolerated = _in_float(line), tolerated_noise(line, limits)
    layers = [layer for layer in line.details.layers if layer.share > 0] if line.details else []
    layers = [layer for layer in layers if _pattern(layer) not in kept]
    if not line.details or not layers or tolerated is None:
        return None
    # Older summaries kept only the noisiest few, and did not count the rest.
    total = line.details.rounded + len(kept) if line.details.rounded else 2 * len(layers)
    most, few = (max(int(share * total), 1) - len(kept) for share in (_MOST, _FEW))
    for wanted, room, is_likely in (
        (100 * (1 - _MARGIN * tolerated), most, True),
        (100 * (1 - tolerated), most, False),
        (_DOMINANT, few, False),
    ):
        if chosen := _fewest(layers[: max(room, 0)], wanted):
            return _leaving_in_float(line, chosen, is_likely, verdict_text(line, limits))
    return Remedy(
        line,
        f"The noise of {line.precision} is spread over many layers, led by {_named(layers[:3])}, "
        "so most of them would have to stay in float. Add a wider precision to `precisions`, or "
        "`mixed`, which gives each layer its own width.",
    )


def _fewest(layers: Sequence[LayerShare], percent: float) -> Sequence[LayerShare]:
    """The first ones, as many as make this much of the noise; none if all together do not."""
    sums = accumulate(layer.share for layer in layers)
    return layers[: next((count for count, made in enumerate(sums, 1) if made >= percent), 0)]


def _leaving_in_float(
    line: Line, layers: Sequence[LayerShare], is_likely: bool, verdict: str
) -> Remedy:
    kept, precision = _in_float(line), _precision(line)
    patterns = (*kept, *map(_pattern, layers))
    entry = FloatLayers(model=line.model, precision=precision, layers=patterns)
    others = [
        other
        for other in line.sweep_float_layers
        if (other.model, other.precision) != (line.model, precision)
    ]
    subject, them = ("layer", "it") if len(layers) == 1 else ("layers", "them")
    outlook = "should keep the limit" if is_likely else "may be enough, or else shows what is left"
    text = (
        f"{line.precision} {verdict}. The {subject} at fault, by share of the noise at the "
        f"output: {_named(layers)}. This command adds the row {entry.name}, which leaves {them} "
        f"in float{' too' if kept else ''} and {outlook}:"
    )
    return Remedy(line, text, command_with(line.command, [*others, entry]), is_likely)


def _named(layers: Sequence[LayerShare]) -> str:
    def named(layer: LayerShare) -> str:
        name = f"{layer.name}, " if layer.name not in (None, layer.layer) else ""
        return f"{layer.layer} ({name}{layer.share:.3g}%)"

    return listed(list(map(named, layers)), _NAMED)
