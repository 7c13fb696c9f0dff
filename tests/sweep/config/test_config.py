import subprocess
import sys

import onnx
import pytest

from bitsweep.cli import main
from bitsweep.support.errors import ConfigError
from bitsweep.sweep.config.overrides import split_overrides
from bitsweep.sweep.config.resolve import resolve_sweep
from helpers.data import write_listed
from helpers.graphs import Builder, residual_network


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def test_setting_a_key_of_the_tuner_makes_tuned_the_default(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "config/experiment/longer.yaml", "tuning: {seconds: 300}")
    for overrides in (["tuning.seconds=60"], ["experiment=longer"]):
        assert resolve_sweep(overrides).axes.passes == ("tuned",)
        assert resolve_sweep([*overrides, "passes=[O2]"]).axes.passes == ("O2",)


def test_the_default_experiment():
    assert [
        (r.model, r.target, r.precision, r.passes, r.runtime) for r in resolve_sweep([]).rows()
    ] == [
        ("resnet18", "host", "fp32", "O3", "tvm"),
        ("resnet18", "host", "fp32", "", "onnxruntime"),
        ("resnet18", "host", "int8", "O3", "tvm"),
        ("resnet18", "host", "int8", "", "onnxruntime"),
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("precision=[int8]", "precision: unknown key. The nearest is 'precisions'"),
        ("+tuning.second=3", "tuning.second: unknown key. The nearest is 'tuning.seconds'"),
        ("+tuning={second:3}", "tuning.second: unknown key. The nearest is 'tuning.seconds'"),
        ("precisions=[in8]", "precisions: 'in8' is unknown. The nearest is 'int8'"),
        ("passes=[o3]", "passes: 'o3' is unknown. The nearest is 'O3'"),
        ("targets=[hots]", "The nearest is 'host'"),
        ("models=[resnet5]", "The nearest is 'resnet50'"),
        ("models=[absent.onnx]", "absent.onnx does not exist"),
        ("models=[weights.pt]", "holds weights, not a model"),
        ("dataset=/", "Write dataset.path=/"),
        ("models=[]", "models: "),
        ("baselines=[onnx]", "The nearest is 'onnxruntime'"),
        ("experiment=defualt", "The nearest is 'default'"),
        ("dataset=imagnet", "The nearest is 'imagenet'"),
        ("batches=[0]", "batches.0: .*greater than or equal to 1"),
        ("batches=1,2", "batches: several values need brackets"),
        ("threads=true", "threads: a number is needed"),
        ("tuning.seconds=nan", "tuning.seconds: "),
        ("tuning.searches=[ansor]", "tuning.searches.0: .*'generators' or 'metaschedule'"),
        ("tuning.records=[a=b (1)]", r"tuning.records: .*a=b \(1\) does not exist"),
        ("tuning.records=.", "tuning.records: .*holds no tuning records"),
        ("+shapes.conv-layer.input=[1,3,8,8]", "shapes.conv-layer: .*layer.input"),
        ("dataset.path=absent", "dataset.path: .*absent does not exist"),
        ("calibration.path=.", "calibration.path: .*holds no images"),
        ("+shapes.resnet81.input=[1,3,8,8]", "shapes: 'resnet81' is unknown"),
        ("+shapes.resnet18.image=[1,3,8,8]", "shapes.resnet18: 'image' is unknown"),
        ("precisions=[fp32", "cannot be parsed"),
        ("threads", "cannot be parsed"),
        ("threads=${absent}", "absent"),
    ],
)
def test_a_bad_override_names_the_key_and_the_fix(override, message):
    with pytest.raises(ConfigError, match=message):
        resolve_sweep([override])


def test_a_bad_config_exits_with_2_before_any_work(tmp_path, capsys):
    assert main(["run", "precisions=[in8]"]) == 2
    assert "'int8'" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("precision/p", "weights: {bits: 8, per_chanel: true}", "nearest is 'weights.per_channel'"),
        ("precision/p", "activations: {bits: 8}", "need `weights`"),
        ("precision/p", "weights: {bits: 9}", "weights.bits: Input should be 1, 2"),
        ("precision/p", "weights: {bits: true}", "a number is needed"),
        (
            "precision/p",
            "weights: {bits: 4, format: float}",
            "bits of float numbers are one of .8, 16",
        ),
        ("precision/p", "weights: {bits: 4, range: fixed}", "`scale` go together"),
        ("precision/p", "weights: {bits: 4, group_size: 10}", "multiple of 16"),
        ("precision/p", "{weights: {bits: 4}, mixed: {limit: 2}}", "`mixed` needs integer"),
        ("precision/p", "{weights: {bits: 4}, source: true}", "takes no other keys"),
        ("model/m", "sorce: timm:resnet18", "m.yaml: sorce: unknown key. The nearest is 'source'"),
        ("target/t", "threads: 2", "cpu: this key is required"),
        ("target/t", "cpu: [", "not valid YAML"),
        ("target/t", "cpu: host\ncpu: haswell", "duplicate key"),
        ("experiment/e", "", "e.yaml is empty"),
        ("target/t", "- host", "t.yaml"),
        ("pass_list/l", "passes: [plan_memroy]", "nearest is 'plan_memory'"),
        ("pass_list/l", "passes: [plan_memory, select_kernels]", "select_kernels, plan_memory"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    write(tmp_path / "config" / f"{name}.yaml", text)
    with pytest.raises(ConfigError, match=message):
        resolve_sweep([])


@pytest.mark.parametrize("header", ["", "# @package _global_\r\n", "---\n# @package _global_\n"])
def test_the_users_config_is_read_over_the_bundled_one(tmp_path, header):
    write(tmp_path / "config/target/one.yml", "cpu: host\r\nthreads: 1\r\n".encode("utf-16"))
    text = f"\ufeff{header}targets: [host, one]\r\nthreads: 3\r\n"
    write(tmp_path / "config/experiment/mine.yaml", text)
    sweep = resolve_sweep(["experiment=mine", "batches=4"])
    assert [sweep.target(name).threads for name in sweep.axes.targets] == [3, 1]
    assert sweep.axes.batches == (4,)


def test_the_order_of_overrides_does_not_matter():
    overrides = ["precisions=[int8,int8]", "dataset.limit=5", "experiment=pass_lists"]
    assert resolve_sweep(overrides) == resolve_sweep(overrides[::-1])
    assert resolve_sweep(overrides).axes.precisions == ("int8",)


@pytest.mark.parametrize(
    "name", ["b=1", "set (1)", "données", "a,b", "2012", "it's", 'a "b"', "back\\", "a${b}", "[x]"]
)
def test_paths_stay_text(tmp_path, name):
    write_listed(tmp_path / name, [1, 2])
    sweep = resolve_sweep([f"dataset.path={name}"])
    assert sweep.splits["evaluation"].path == str(tmp_path / name)


def test_imagenet_dir_is_the_default_path(tmp_path, monkeypatch):
    monkeypatch.setenv("IMAGENET_DIR", write_listed(tmp_path / "val", [1, 2]).name)
    assert resolve_sweep([]).splits["evaluation"].path == str(tmp_path / "val")
    assert resolve_sweep(["dataset=sample"]).splits["evaluation"].path is None
    with pytest.raises(ConfigError, match="would be scored too"):
        resolve_sweep(["calibration.path=val"])


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("a=[x, y]  b.c=1 +d={e: [1, 2]}", ["a=[x, y]", "b.c=1", "+d={e: [1, 2]}"]),
        ("a=my folder/it's b=2", ["a=my folder/it's", "b=2"]),
        ('a="x/b=1, c d=(1)/é" b=2', ['a="x/b=1, c d=(1)/é"', "b=2"]),
        ('b=2 a="x y', ["b=2", 'a="x y"']),
        ("", []),
    ],
)
def test_one_string_of_overrides_is_split(text, parts):
    assert split_overrides(text) == parts


def test_files_are_named_by_stem_and_by_folder_where_they_collide(tmp_path):
    for name in ("a/model", "b/model", "b/résumé (1)", "b/resnet18"):
        write(tmp_path / f"{name}.onnx", residual_network(classes=2).SerializeToString())
    listed = "a/model.onnx,b/model.onnx,b/résumé (1).onnx,./a/model.onnx,b/resnet18.onnx,resnet18"
    sweep = resolve_sweep([f"models=[{listed},timm:resnet34]"])
    assert sweep.axes.models == (
        "a-model",
        "b-model",
        "résumé (1)",
        "b-resnet18",
        "resnet18",
        "resnet34",
    )


def test_combinations_that_cannot_exist_are_unsupported():
    onnx.save(residual_network(batch=1, classes=2), "fixed.onnx")
    g = Builder()
    onnx.save(g.model(g.round_trip(g.input(["N", 4]), 0.1)), "quantized.onnx")
    overrides = ["models=[fixed.onnx,quantized.onnx]", "batches=[1,2]", "precisions=fp32"]
    reasons = [row.unsupported for row in resolve_sweep([*overrides, "baselines=[]"]).rows()]
    assert reasons[0] is None and "batches=[1]" in reasons[1]
    assert all("already quantized" in reason for reason in reasons[2:])


def test_resolving_a_sweep_imports_neither_torch_nor_tvm():
    code = (
        "import sys, bitsweep.report.finish, bitsweep.sweep.config.resolve as r;"
        "r.resolve_sweep([]);"
        "print(sorted({'torch', 'tvm', 'onnx'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_torch_baselines_say_what_they_cannot_run(tmp_path):
    onnx.save(residual_network(), tmp_path / "net.onnx")
    rows = resolve_sweep(["models=[resnet18,net.onnx]", "baselines=[inductor]"]).rows()
    timm_float, timm_int8, *files = (row.unsupported for row in rows if row.is_baseline)
    assert timm_float is None and "only the float model" in timm_int8
    assert all("an ONNX file" in reason for reason in files)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source: layer", "go together"),
        ("source: layer\nlayer: {input: [4,2,2], outputs: 4, kernel: [3,3]}", "add padding"),
        ("source: layer\nlayer: {input: [4,2,2], outputs: 3, kernel: [1,1], groups: 2}", "divide"),
    ],
)
def test_an_impossible_layer_is_refused(tmp_path, text, message):
    write(tmp_path / "config/model/mine.yaml", text)
    with pytest.raises(ConfigError, match=message):
        resolve_sweep(["models=[mine]"])


def test_named_records_count_as_changed_unless_they_are_the_sweeps_own(tmp_path):
    def keys(text):
        for folder in ("results/tuning", "theirs"):
            write(tmp_path / folder / "records.jsonl", text)
        return [resolve_sweep([f"tuning.records={f}"]).record_fingerprints for f in (".", "theirs")]

    (own, theirs), (own_later, theirs_later) = keys("a"), keys("ab")
    assert own == own_later and theirs != theirs_later


def test_each_baseline_gets_the_file_and_setting_for_its_precision(monkeypatch):
    monkeypatch.setattr("bitsweep.baselines.table.cpu_flags", lambda: {"avx512_bf16"})
    overrides = ["precisions=[bf16,w7a8,mixed]", "baselines=[onnxruntime,openvino]"]
    rows = [row for row in resolve_sweep(overrides).rows() if row.is_baseline]
    assert [
        (r.runner, r.artifact_file().removeprefix("results/models/resnet18/")) for r in rows
    ] == [
        ("onnxruntime", "bf16/model.onnx"),
        ("openvino-bf16", "model.onnx"),
        ("onnxruntime", "w7a8/onnxruntime.onnx"),
        ("openvino", "w7a8/model.onnx"),
        ("onnxruntime", "mixed/host/model.onnx"),
        ("openvino", "mixed/host/model.onnx"),
    ]
    monkeypatch.setattr("bitsweep.baselines.table.cpu_flags", set)
    assert "would not compute in bf16" in resolve_sweep(overrides).rows()[2].unsupported
