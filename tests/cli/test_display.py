"""What a sweep's events put on a terminal, and into a file."""

import time

import pytest

from bitsweep.cli.display import Display
from bitsweep.support.events import Event, new_events


@pytest.fixture
def wait(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def begun(wait):
    display = Display()
    display.take(Event("planned", counts={"export": 1, "latency": 3}))
    for step, rule, seconds in (("m/export", "export", 4), ("a/latency", "latency", 10)):
        display.take(Event("started", step, rule))
        wait(seconds)
        display.take(Event("finished", step, rule))
        display.refresh()
    display.take(Event("started", "[b]/latency", "latency"))
    display.take(Event("progress", "[b]/latency", text="3/10 rounds timed"))
    return display


def test_a_file_is_told_of_each_step_and_gets_a_line_a_minute_while_none_ends(wait, capsys):
    display = begun(wait)
    for _ in range(7):
        wait(30)
        display.refresh()
    display.take(Event("warning", "[b]/latency", text="it is slow"))
    for step in ("[b]/latency", "c/latency"):
        display.take(Event("started", step, "latency"))
        display.take(Event("finished", step, "latency"))
    display.close()
    assert capsys.readouterr().err.splitlines() == [
        "[2/4] m/export: 4 s",
        "[2/4] a/latency: 10 s",
        "[2/4] [b]/latency: 3/10 rounds timed",
        "[b]/latency: it is slow",
        "[4/4] latency, 2 steps: 0 s",
    ]


def test_steps_that_end_close_together_share_a_line(wait, capsys):
    display = Display()
    display.take(Event("planned", counts=dict.fromkeys("abcd", 1)))
    for rule, seconds in zip("abcd", (4, 1, 12, 2), strict=True):
        display.take(Event("started", rule, rule))
        wait(seconds)
        display.take(Event("finished", rule, rule))
        display.refresh()
    display.close()
    assert capsys.readouterr().err == "[3/4] a: 4 s; b: 1 s; c: 12 s\n[4/4] d: 2 s\n"


def test_a_terminal_shows_what_is_done_what_runs_and_the_time_left(wait, capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    display = begun(wait)
    wait(3)
    display.refresh()
    display.close()
    shown = capsys.readouterr().err
    assert "2/4 steps done, about 0:00:17 left\n  [b]/latency  3/10 rounds timed" in shown
    assert "m/export: 4 s" not in shown


def test_the_time_left_comes_from_earlier_steps_and_from_how_many_run_at_once(
    wait, capsys, monkeypatch
):
    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    display = Display()
    display.take(Event("planned", counts={"compile": 6}, seconds={"compile": 10, "export": 99}))
    display.refresh()
    for step in "ab":
        display.take(Event("started", step, "compile"))
    wait(5)
    display.refresh()
    display.close()
    shown = capsys.readouterr().err
    assert "about 0:01:00 left" in shown
    assert "about 0:00:25 left" in shown


def test_half_a_line_waits_for_its_end(tmp_path):
    with (tmp_path / "events").open("ab", 0) as written, (tmp_path / "events").open("rb") as read:
        written.write(b'{"kind": "started"}\n{"kind": "fin')
        assert list(new_events(read)) == [Event("started")]
        written.write(b'ished"}\n')
        assert list(new_events(read)) == [Event("finished")]
