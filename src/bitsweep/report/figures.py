"""The figures of one group of rows, as SVG."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from bitsweep.formats import label_of
from bitsweep.report.cells import choice_name
from bitsweep.report.criteria import known_metrics, scored_metrics
from bitsweep.report.groups import Group, median_ms, ratio, speed
from bitsweep.results.summary import Details, Line
from bitsweep.support.tables import shortened
from bitsweep.tasks.metric import Metric
from bitsweep.tasks.signal import Signal

_STYLE: Any = {
    "svg.hashsalt": "bitsweep",
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_WIDE_RANGE, _MOST_BARS, _MOST_CURVES, _LONGEST_NAME = 8, 30, 10, 32
_GREY = "#8a93a3"


def figures_of(group: Group) -> Iterator[tuple[str, str, bytes]]:
    """Each one's name, caption (its docstring) and image. One without data is left out."""
    names = "tradeoff", "bit-widths", "passes", "roofline", "tuning"
    drawings = _tradeoff, _bit_widths, _pass_effects, _roofline, _tuning
    for name, draw in zip(names, drawings, strict=True):
        with matplotlib.rc_context(_STYLE):
            if figure := draw(group):
                image = io.BytesIO()
                figure.savefig(image, format="svg", metadata={"Date": None})
                yield name, " ".join((draw.__doc__ or "").split()), image.getvalue()


def pareto_front(points: Sequence[tuple[float, float]]) -> list[int]:
    """The indices of those that no other beats in both time and score, fastest first."""
    front: list[int] = []
    for index in sorted(range(len(points)), key=lambda i: (points[i][0], -points[i][1])):
        if not front or points[index][1] > points[front[-1]][1]:
            front.append(index)
    return front


def _figure(height: float = 3.6) -> Figure:
    return Figure(figsize=(6.4, height), layout="constrained")


def _logarithmic(axis: Any) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=8))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _by_precision(group: Group, lines: Sequence[Line]) -> Iterator[tuple[str, str, list[Line]]]:
    for index, name in enumerate(dict.fromkeys(line.precision for line in group.lines)):
        if own := [line for line in lines if line.precision == name]:
            yield shortened(name, _LONGEST_NAME), f"C{index}", own


def _bars(lines: Sequence[Line], middle: str, low: str, high: str) -> np.ndarray:
    ends = [
        [line.get(middle) if line.get(end) is None else line.get(end) for line in lines]
        for end in (low, high)
    ]
    return abs(np.array(ends) - [line.get(middle) for line in lines])


def _score_bars(lines: Sequence[Line], metric: Metric) -> np.ndarray:
    bars = [
        _bars([line], "score_change", "score_change_low", "score_change_high")[:, 0]
        if line.metric == metric.name and line.score_change is not None
        else np.zeros(2)
        for line in lines
    ]
    return np.transpose(bars)


def _tradeoff(group: Group) -> Figure | None:
    """Accuracy against latency, with 95% intervals; the score's is that of its change from float.
    Hollow marks are baselines. The figures' times are corrected for the machine's drift.
    """
    scored = {each for line in group.timed for each in scored_metrics(line)}
    # Any task's own metric says more than those that every model has.
    known = sorted(known_metrics(*group.timed), key=lambda each: each in Signal.metrics)
    if not (metric := next((each for each in known if each in scored), None)):
        return None
    figure, measure = _figure(), metric.name
    axes = figure.subplots()
    points = [line for line in group.steadied if line.get(measure) is not None]
    for name, colour, lines in _by_precision(group, points):
        for runtime in dict.fromkeys(line.runtime for line in lines):
            own = [line for line in lines if line.runtime == runtime]
            axes.errorbar(
                [median_ms(line) for line in own],
                [metric.of(line) for line in own],
                xerr=_bars(own, "latency_median_ms", "latency_low_ms", "latency_high_ms"),
                yerr=_score_bars(own, metric),
                fmt={"tvm": "o", "onnxruntime": "s", "openvino": "D"}.get(runtime, "^"),
                color=colour,
                markerfacecolor=colour if runtime == "tvm" else "white",
                elinewidth=0.5,
                label=name if runtime == "tvm" else f"{name}, {runtime}",
            )
    front = [
        points[i]
        for i in pareto_front([(median_ms(p), metric.direction * metric.of(p)) for p in points])
    ]
    times, scores = ([line.get(key) for line in front] for key in ("latency_median_ms", measure))
    axes.step(
        times, scores, where="post", color="black", linewidth=1, label="Pareto front", zorder=1
    )
    for index, line in enumerate(front[:5]):
        point = median_ms(line), metric.of(line)
        axes.annotate(
            shortened(choice_name(line), _LONGEST_NAME),
            point,
            (8, -24 if index % 2 else 18),
            textcoords="offset points",
            fontsize=8,
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},
            arrowprops={"arrowstyle": "-", "linewidth": 0.5, "relpos": (0, 0.5)},
        )
    latencies = [median_ms(line) for line in points]
    if max(latencies) > _WIDE_RANGE * min(latencies):
        _logarithmic(axes.xaxis)
    else:
        axes.set_xlim(0, 1.15 * max(latencies))
    axes.margins(y=0.15)
    axes.set(xlabel="latency (ms)", ylabel=metric.axis_label)
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return figure


def _bit_widths(group: Group) -> Figure | None:
    """Each precision's fastest combination."""
    own = [line for line in group.steadied if line.passes]
    fastest = [(name, colour, lines[0]) for name, colour, lines in _by_precision(group, own)][
        :_MOST_BARS
    ]
    if len(fastest) < 2:
        return None
    names, colours, lines = zip(*fastest, strict=True)
    figure = _figure(1 + 0.3 * len(lines))
    columns = {
        "latency_median_ms": "latency (ms)",
        "size_mb": "library (MB)",
        "peak_memory_mb": "peak memory (MB)",
    }
    for axes, (key, label) in zip(figure.subplots(1, 3, sharey=True), columns.items(), strict=True):
        values = [line.get(key) or 0 for line in lines]
        bars = axes.barh(range(len(names)), values, color=colours, tick_label=names)
        labels = [f"{value:.3g}" if value < 100 else f"{value:.0f}" for value in values]
        axes.bar_label(bars, labels, padding=2, fontsize=8)
        axes.set(xlabel=label, xticks=[], xlim=(0, 1.35 * max(values) or 1))
        axes.set_ylim(len(names) - 0.4, -0.6)
    return figure


def _pass_effects(group: Group) -> Figure | None:
    """Each pass list's effect. Red is slower, green faster, and grey a tie."""
    effects = sorted(group.effects, key=lambda pair: (pair[0].precision, ratio(*pair)))[:_MOST_BARS]
    if not effects:
        return None
    figure = _figure(1 + 0.2 * len(effects))
    axes = figure.subplots()
    times = np.array([[speed(base)[1] / each for each in speed(line)] for line, base in effects])
    colours = [
        _GREY if group.is_tie(*pair) else "C3" if ratio(*pair) < 1 else "C2" for pair in effects
    ]
    names = [shortened(choice_name(line), _LONGEST_NAME) for line, _ in effects]
    errors = abs(times[:, [2, 0]] - times[:, [1]]).T
    bars = axes.barh(range(len(names)), times[:, 1] - 1, left=1, color=colours, tick_label=names)
    axes.errorbar(times[:, 1], range(len(bars)), xerr=errors, fmt="none", ecolor="k", linewidth=0.6)
    axes.axvline(1, color="black", linewidth=1)
    axes.tick_params(axis="y", labelsize=8)
    axes.set(xlabel="time, against the list that it was made from", ylim=(len(names) - 0.4, -0.6))
    if times.max() > _WIDE_RANGE:
        _logarithmic(axes.xaxis)
    return figure


def _details(lines: Sequence[Line]) -> list[Details]:
    return [line.details for line in lines if line.details]


def _roofline(group: Group) -> Figure | None:
    """Each combination's rate under the measured peaks. The slope is the fastest cache's."""
    lines = [
        line for line in group.timed if (own := line.details) and own.bandwidth and own.operations
    ]
    if not (details := _details(lines)):
        return None
    figure, bandwidth = _figure(), details[0].bandwidth
    axes, intensities = figure.subplots(), [each.operations / each.bytes for each in details]
    along = np.geomspace(min(min(intensities) / 2, 1), max(2 * max(intensities), 100), 80)
    for kind, dashes in ((label_of("int8"), "--"), (label_of("float32"), "-")):
        roof = np.minimum(max(each.peaks[kind] for each in details), along * max(bandwidth)) / 1e9
        axes.plot(along, roof, dashes, color="black", linewidth=1, label=f"{kind} peak")
    from_memory = np.minimum(roof, along * bandwidth[-1] / 1e9)
    axes.plot(along, from_memory, ":", color=_GREY, label="from main memory")
    for name, colour, rows in _by_precision(group, lines):
        work, moved, ms = np.array([(d.operations, d.bytes, d.kernel_ms) for d in _details(rows)]).T
        axes.plot(work / moved, work / ms / 1e6, "o", color=colour, label=name)
    for axis in (axes.xaxis, axes.yaxis):
        _logarithmic(axis)
    axes.set(xlabel="operations for each byte moved", ylabel="Gop/s")
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return figure


def _tuning(group: Group) -> Figure | None:
    """The model's time as estimated from the best kernels so far."""
    lines = [line for line in group.timed if line.details and line.details.tuning][:_MOST_CURVES]
    if not lines:
        return None
    figure = _figure(3)
    axes = figure.subplots()
    for line, details in zip(lines, _details(lines), strict=True):
        axes.step(
            *np.transpose(details.tuning),
            where="post",
            label=shortened(choice_name(line), _LONGEST_NAME),
        )
    axes.set(xlabel="trials", ylabel="estimated time (ms)", ylim=(0, 1.1 * axes.get_ylim()[1]))
    figure.legend(loc="outside right upper", frameon=False, fontsize=8)
    return figure
