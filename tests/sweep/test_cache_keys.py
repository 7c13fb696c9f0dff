import grimp
import pytest

from bitsweep.sweep import cache_keys

STEPS = [
    "models.export",
    "datasets.preprocess",
    "measure.probe",
    "quantize.quantizer",
    "tuning.tune",
    "measure.profile",
    "compiler.build",
    "measure.verify",
    "measure.latency",
    "measure.accuracy",
    "report.outputs",
]


def names_under(step):
    files, libraries = cache_keys.reached_from(step)
    return {str(path.relative_to(cache_keys._PACKAGE)) for path in files} | libraries


@pytest.mark.parametrize("step", STEPS)
def test_a_step_covers_exactly_the_modules_that_it_imports(step):
    graph = grimp.build_graph("bitsweep", cache_dir=None)
    modules = {f"bitsweep.{step}", *graph.find_upstream_modules(f"bitsweep.{step}")}
    expected = {name.removeprefix("bitsweep.").replace(".", "/") + ".py" for name in modules}
    assert {name for name in names_under(step) if name.endswith(".py")} == expected


def test_data_files_and_libraries_count_only_where_they_are_used():
    assert {"report/page.html", "matplotlib"} <= names_under("report.outputs")
    assert "datasets/wnids.txt" in names_under("datasets.preprocess")
    assert not any(name.startswith("report") for name in names_under("tuning.tune"))
    assert not {"tvm", "compiler/pipeline.py"} & names_under("quantize.quantizer")


def test_another_tvm_changes_only_the_keys_of_steps_that_use_it(monkeypatch):
    before = [cache_keys.code_key(step) for step in ("compiler.build", "models.export")]
    state = cache_keys._library_state
    monkeypatch.setattr(
        cache_keys,
        "_library_state",
        lambda name, portable: state(name, portable) * (1 + (name == "tvm")),
    )
    assert cache_keys.code_key("compiler.build") != before[0]
    assert cache_keys.code_key("models.export") == before[1]


def test_the_key_of_tuning_records_is_the_same_in_another_installation(monkeypatch):
    def keys():
        cache_keys._library_state.cache_clear()
        return cache_keys.kernel_code_key(), cache_keys.code_key("compiler.build")

    with monkeypatch.context() as patch:
        patch.setattr(cache_keys, "fingerprint", lambda _: "installed at another time")
        elsewhere = keys()
    here = keys()
    assert elsewhere[0] == here[0] and elsewhere[1] != here[1]
