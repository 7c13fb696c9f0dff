"""The search itself, on kernels whose times are made up."""

import json
from collections import Counter

import pytest

from bitsweep.support.errors import BitsweepError
from bitsweep.tuning.search import Search
from bitsweep.tuning.settings import Tuning
from bitsweep.tuning.task import TuningTask
from helpers.records import cpu_store, direct

CONDITIONS = {"cpu": "one", "threads": 2, "code": "a"}


class MadeUp(TuningTask):
    """A tile of 9 pixels is fastest. `timed` lists the trials."""

    def __init__(self, index, timed):
        super().__init__(f"kernel{index}", f"kernel{index}", direct(1))
        self.seconds, self.timed = 1.0, timed

    def accepts(self, candidate):
        return True

    def propose(self, records, count):
        fresh = (direct(pixels) for pixels in range(2, 40))
        return [choice for choice in fresh if choice not in {r.choice for r in records}][:count]

    def time(self, choice):
        return 10 + abs(choice.pixels - 9)

    def measure(self, candidates):
        self.timed += [self.key] * len(candidates)
        return [self.time(choice) for choice in (self.rule, *candidates)]

    def function(self, candidate):
        raise NotImplementedError


def searched(folder, trials, seconds=1000, kernels=2, kind=MadeUp, conditions=CONDITIONS):
    timed = []
    search = Search([kind(index, timed) for index in range(kernels)], cpu_store(folder, conditions))
    search.run(Tuning(seconds=seconds, trials=trials))
    return search, Counter(timed)


def best_pixels(search):
    return [choice.pixels for choice in search.best().values()]


def test_a_tiny_budget_is_spread_over_the_kernels(tmp_path):
    search, timed = searched(tmp_path, 64, kernels=20)
    assert timed.total() == 64 and len(timed) == len(search.best()) == 20


def test_the_budget_goes_where_the_time_is(tmp_path):
    class Unequal(MadeUp):
        def __init__(self, index, timed):
            super().__init__(index, timed)
            self.seconds = 10.0**index

    _, timed = searched(tmp_path, 40, kernels=3, kind=Unequal)
    assert timed["kernel2"] > 2 * timed["kernel1"] > 2 * timed["kernel0"]


@pytest.mark.parametrize(("trials", "seconds"), [(0, 1000), (1000, 0)])
def test_either_budget_ends_the_search(tmp_path, trials, seconds):
    search, timed = searched(tmp_path, trials, seconds)
    assert search.best() == {} and not timed


def test_the_search_ends_with_the_fastest_once_all_are_tried(tmp_path):
    search, timed = searched(tmp_path, 10_000)
    assert best_pixels(search) == [9, 9] and timed.total() < 200


def test_one_lucky_time_does_not_displace_the_rule(tmp_path):
    class Noisy(MadeUp):
        lucky = True

        def time(self, choice):
            if choice.pixels == 3 and self.lucky:
                self.lucky = False
                return 9
            return 10 if choice == self.rule else 12

    assert best_pixels(searched(tmp_path, 16, kernels=1, kind=Noisy)[0]) == [1]


def test_a_candidate_that_fails_its_check_is_never_chosen_or_tried_again(tmp_path):
    class Wrong(MadeUp):
        def time(self, choice):
            return None if choice.pixels == 9 else super().time(choice)

    assert best_pixels(searched(tmp_path, 1000, kernels=1, kind=Wrong)[0]) == [8]
    search, timed = searched(tmp_path, 1000, kernels=1)
    assert best_pixels(search) == [8] and not timed


def test_a_cut_off_store_resumes_with_only_the_remainder(tmp_path):
    searched(tmp_path, 16)
    (path,) = tmp_path.glob("*.jsonl")
    path.write_bytes(path.read_bytes()[:-40])
    assert searched(tmp_path, 32)[1].total() == 17
    search, timed = searched(tmp_path, 32)
    assert search.trials == 32 and not timed


def test_records_belong_to_their_conditions(tmp_path):
    searched(tmp_path, 8)
    assert searched(tmp_path, 0)[0].trials == 8
    assert searched(tmp_path, 0, conditions={**CONDITIONS, "threads": 1})[0].trials == 0


@pytest.mark.parametrize(
    ("changes", "used", "note"),
    [
        ({}, 8, ""),
        ({"code": "b"}, 8, "other kernel code"),
        ({"cpu": "two"}, 0, "unused: cpu differ"),
    ],
)
def test_named_records_are_used_if_the_machine_is_of_their_kind(tmp_path, changes, used, note):
    searched(tmp_path / "theirs/results/tuning", 8)
    store = cpu_store(tmp_path / "ours", CONDITIONS | changes)
    notes = store.consult([tmp_path / "theirs", tmp_path / "theirs/results"], ["cpu", "threads"])
    assert len(store.all) == used and bool(notes) == bool(note) and note in "".join(notes)
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [("kernel,seconds", "does not start with"), (json.dumps({"format": 99}), "newer bitsweep")],
)
def test_a_named_file_that_holds_no_records_is_refused(tmp_path, line, message):
    (tmp_path / "other.jsonl").write_text(line)
    with pytest.raises(BitsweepError, match=message):
        cpu_store(tmp_path / "ours", CONDITIONS).consult([tmp_path], ["cpu"])
