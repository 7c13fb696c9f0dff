"""Seeded hostile values through exports, under AddressSanitizer and between guard pages."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from bitsweep.compiler.frontend.converters.table import CONVERTERS
from bitsweep.compiler.frontend.guards.checker import Guard
from bitsweep.models.settings import Model
from bitsweep.results.library import read_info
from helpers.data import export, export_model
from helpers.decoders import save_decoder
from helpers.graphs import Builder, residual_network
from helpers.precisions import INT8, bundled
from helpers.shipping import exported
from helpers.verifying import Row

pytestmark = pytest.mark.xdist_group("fuzz")
RUN, PREFILL, DECODE = range(3)
ROWS, WIDTH, LONGEST, OFFSET, CALLS = 3000, 32, 12, 2, 400
FAR = [10**6, -(10**6), 2**31, -(2**31) - 1, 2**32, 2**61, 2**63 - 3, -(2**63)]
ODD_FLOATS = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, 2**31, -0.0], np.float32)


def fuzzed(row, calls):
    """What each call gave: ok, or its error. A call is its kind, and then arrays."""
    folder = exported(row, "net")
    sources = Path(__file__).with_name("fuzz.c"), folder / "libnet.a"
    options = "-O1", "-g", "-fsanitize=address", f"-I{folder}", "-lm", "-pthread"
    subprocess.run(["gcc", *sources, *options, "-o", program := folder / "fuzz"], check=True)
    given = b"".join(
        np.int64(kind).tobytes()
        + b"".join(np.int64(x.nbytes).tobytes() + x.tobytes() for x in arrays)
        for kind, *arrays in calls
    )
    lines = []
    for side in ([], ["upper"]):
        # Older sanitizers cannot start under the address randomization of newer kernels.
        command = ["setarch", "-R", program, *side]
        done = subprocess.run(command, input=given, capture_output=True, check=False)
        assert not done.returncode and not done.stderr, done.stderr.decode()
        lines.append(done.stdout.decode().splitlines())
    assert lines[0] == lines[1] and len(lines[0]) == len(calls)
    return lines[0]


def with_odd_floats(rng, shape):
    values = rng.standard_normal(shape, np.float32)
    is_odd = rng.random(shape) < rng.choice([0, 0.02, 0.5, 1])
    return np.where(is_odd, rng.choice(ODD_FLOATS[: rng.integers(1, 9)], shape), values)


def indexing_network():
    """Each node that can fail has the name of the input that makes it."""
    rng, g = np.random.default_rng(0), Builder()
    ids, mask = (g.input([1, "T"], "int64", name) for name in ("ids", "mask"))
    real = g.input([1, "T"], name="real")
    columns, targets = (g.input([1, "T", 2], "int64", name) for name in ("columns", "targets"))
    pairs, places = (g.input([1, 3, 2], "int64", name) for name in ("pairs", "places"))
    divisors = g.input([1, "T"], "int64", "divisors")
    grid, scores = g.input([1, 2, 2, 2], name="grid"), g.input([1, 9], name="scores")

    def named(name, *arguments, **attributes):
        result = g(*arguments, **attributes)
        g.nodes[-1].name = name
        return result

    def table(rows):
        return rng.normal(size=(rows, WIDTH))

    def long(value):
        return g.constant(value, "int64")

    words = named("ids", "Gather", table(ROWS), g("Add", ids, long(OFFSET)))
    positions = named("mask", "Gather", table(LONGEST + 1), g("CumSum", mask, long(1)))
    buckets = named("real", "Gather", table(5), g("Cast", real, to=TensorProto.INT64))
    hidden = g("MatMul", g("Add", g("Add", words, positions), buckets), table(WIDTH))
    picked = named("columns", "GatherElements", hidden, columns, axis=2)
    best = g("TopK", scores, long([3]))
    g.nodes[-1].output.append("ranks")
    outputs = [
        named("targets", "ScatterElements", hidden, targets, picked, axis=2),
        named("pairs", "GatherND", g("Squeeze", hidden, long([0])), pairs),
        named("places", "ScatterND", scores, places, np.ones((1, 3))),
        named("divisors", "Div", ids, g("Add", divisors, long(1))),
        named("grid", "GridSample", rng.normal(size=(1, 3, 5, 5)), grid, padding_mode="reflection"),
        g("Gather", table(9), g("ArgMax", scores, axis=1)),
        g("Gather", table(9), "ranks"),
        g("OneHot", divisors, long(4), [0, 1]),
        best,
    ]
    return g.model(*outputs)


def indexing_call(rng):
    """The call, and a pattern for what it must give."""
    length = int(rng.integers(2, LONGEST + 1))
    limits = {
        "ids": ((1, length), ROWS),
        "columns": ((1, length, 2), WIDTH),
        "targets": ((1, length, 2), WIDTH),
        "pairs": ((1, 3, 2), np.array([length, WIDTH])),
        "places": ((1, 3, 2), np.array([1, 9])),
    }
    given = {name: rng.integers(-size, size, shape) for name, (shape, size) in limits.items()}
    given["ids"] -= OFFSET
    given["mask"] = rng.integers(0, 2, (1, length))
    given["real"] = rng.uniform(-5, 5, (1, length)).astype(np.float32)
    given["divisors"] = rng.choice([-2, 0, 7, *FAR], (1, length))
    given["grid"] = np.nan_to_num(with_odd_floats(rng, (1, 2, 2, 2)), posinf=np.inf, neginf=-np.inf)
    given["scores"] = with_odd_floats(rng, (1, 9))
    name, size = rng.choice([*given, "size", "none"]), length
    expected = f".*'{name}'.*"
    if name in limits:
        at = tuple(rng.integers(limits[name][0]))
        end = np.broadcast_to(limits[name][1], limits[name][0])[at]
        given[name][at] = rng.choice([end, -end - 1, *FAR[:-1]]) - OFFSET * (name == "ids")
        expected += f" is {given[name][at] + OFFSET * (name == 'ids')}, .* below {end}"
    elif name == "size":
        size = rng.choice([1, 0, -1, LONGEST + 1, *FAR])
        expected = f"size 0 is {size}, and must be from 2 to {LONGEST},.*"
    elif name in ("scores", "none"):
        expected = "ok"
    else:
        wrong = {"mask": FAR[:6], "real": [5, -6, 1e6, 1e18], "divisors": [-1], "grid": [np.nan]}
        given[name].flat[rng.integers(given[name].size)] = rng.choice(wrong[name])
    order = "ids mask real columns targets pairs places divisors grid scores"
    return (RUN, np.int64(size), *map(given.get, order.split())), expected


@pytest.fixture(scope="module")
def indexing_files(tmp_path_factory):
    shapes = {name: [1, f"2..{LONGEST}"] for name in ("ids", "mask", "real", "divisors")}
    shapes |= {name: [1, f"2..{LONGEST}", 2] for name in ("columns", "targets")}
    return export(indexing_network(), tmp_path_factory.mktemp("indexing"), shapes)


def indexing_calls():
    rng = np.random.default_rng(0)
    return zip(*(indexing_call(rng) for _ in range(CALLS)), strict=True)


@pytest.mark.parametrize(("precision", "passes"), [(None, "O0"), ("w4g32", "O3")])
def test_each_bad_index_is_named_and_nothing_strays(indexing_files, tmp_path, precision, passes):
    row = Row(indexing_files, tmp_path, precision and bundled(precision)).compile(passes=passes)
    calls, patterns = indexing_calls()
    for line, pattern in zip(fuzzed(row, calls), patterns, strict=True):
        assert re.fullmatch(pattern, line)
    assert patterns.count("ok") > CALLS / 10


def test_the_fuzz_finds_a_gather_without_its_guard(tmp_path, monkeypatch):
    unguarded = [step for step in CONVERTERS["Gather"] if not isinstance(step, Guard)]
    monkeypatch.setitem(CONVERTERS, "Gather", unguarded)
    g = Builder()
    model = g.model(g("Gather", np.ones((ROWS, WIDTH)), g.input([1, 1], "int64")))
    with pytest.raises(AssertionError, match="AddressSanitizer"):
        fuzzed(Row(model, tmp_path).compile(), [(RUN, np.int64(0), np.int64(ROWS))])


def test_nan_and_infinity_keep_integer_kernels_in_bounds(tmp_path):
    rng, row = np.random.default_rng(0), Row(residual_network(classes=10), tmp_path, INT8)
    calls = [(RUN, np.int64(0), with_odd_floats(rng, (1, 3, 20, 24))) for _ in range(50)]
    assert set(fuzzed(row.compile(), calls)) == {"ok"}


def test_any_tokens_and_positions_keep_a_decoder_in_bounds(tmp_path):
    save_decoder(tmp_path / "source", "llama", num_hidden_layers=1)
    files = tmp_path / "model.onnx", tmp_path / "model.json"
    export_model(Model(source=f"hf:{tmp_path / 'source'}"), {"input_ids": [1, 16]}, *files)
    row, rng = Row(files, tmp_path).compile(), np.random.default_rng(0)
    decoder, reached, calls, are_valid = read_info(row.library).decoder, 0, [], []

    def mostly(usual, *others):
        return int(usual if rng.random() < 0.85 else rng.choice([*others, *FAR]))

    for kind in rng.integers(3, size=CALLS):
        room = decoder.positions - (first := mostly(rng.integers(reached + 1), -1, reached + 1))
        tokens = rng.integers(decoder.vocabulary, size=1 if kind == DECODE else rng.integers(1, 40))
        tokens[-1] = mostly(tokens[-1], -1, decoder.vocabulary)
        count = len(tokens) if kind == DECODE else mostly(len(tokens), 0, decoder.positions + 1)
        are_known = 0 <= tokens[-1] < decoder.vocabulary
        if kind == RUN:
            calls.append((RUN, np.int64(count), tokens))
            are_valid.append(are_known and count == len(tokens))
        else:
            calls.append((kind, tokens, np.array([count, first])))
            are_valid.append(are_known and 0 <= first <= reached and 0 < count <= room)
            reached = first + count if are_valid[-1] else reached
    assert [line == "ok" for line in fuzzed(row, calls)] == are_valid
    assert CALLS / 4 < sum(are_valid) < CALLS * 3 / 4
