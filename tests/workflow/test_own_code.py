"""The manual's examples of a user's module, pass and kernel, run as the manual gives them."""

import csv
import json
import re

import pytest
import torch

from bitsweep.cli import main
from bitsweep.sweep.config.config_files import bundle_root
from helpers.docs import write_example_files
from helpers.sweeps import QUICK, jobs, run, summary, sweep

pytestmark = pytest.mark.xdist_group("own code")
ARGUMENTS = [
    *QUICK,
    "models=[my-module]",
    "precisions=[fp32]",
    "passes=[own]",
    "dump_ir=true",
    "dataset.limit=4",
]
OWN, BASE = (f"results/runs/my-module/host/fp32/{name}/b1" for name in ("own", "O3"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    for page in ("passes.md", "models.md"):
        write_example_files(bundle_root() / "docs" / page, folder)
    with (folder / "config/pass_list/own.yaml").open("a") as file:
        file.write("  - record_workloads\n")
    names = {}
    exec((folder / "my_net.py").read_text(), names)  # noqa: S102
    torch.save(
        {"state_dict": torch.nn.DataParallel(names["Net"](width=32)).state_dict()},
        folder / "net.pt",
    )
    sweep(folder, *ARGUMENTS)
    return folder


def inspected(capsys, *arguments):
    assert main(["inspect", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_the_kernel_is_checked_and_timed_beside_ours(folder, capsys):
    assert [(row["passes"], row["status"]) for row in summary(folder)] == [
        ("O3", "ok"),
        ("own", "ok"),
    ]
    assert all(
        "random weights" not in row["notes"] and float(row["snr_db"] or 999) > 80
        for row in summary(folder)
    )
    kernels = json.loads(inspected(capsys, folder / OWN, "--json"))["kernels"]
    (own,) = [kernel for kernel in kernels if "mine.matmul" in kernel["implementation"]]
    assert own["ms"] > 0 and own["tensors"].startswith("float32[1, 32]")
    beside = inspected(capsys, folder / BASE, folder / OWN)
    assert (
        re.search(r"dense_32to10_1 +\d.*direct.* -\n", beside)
        and "the user's mine.matmul" in beside
    )
    page = (folder / "results/report.html").read_text()
    assert re.search(r'<td>own</td><td>O3</td><td class="figure">(tie|[\d.]+x)', page)


def test_the_pass_ran_and_the_dumps_show_it(folder, capsys):
    dumps = folder / OWN / "ir"
    assert [path.name for path in sorted(dumps.glob("*.relax"))][:2] == [
        "00-start.relax",
        "01-select_kernels.relax",
    ]
    marked = [path for path in dumps.glob("kernels/*.tir") if "max_step" in path.read_text()]
    assert marked and all(path.with_suffix(".s").exists() for path in marked)
    code = inspected(capsys, folder / OWN, "--kernel", marked[0].stem)
    assert "max_step" in code and "ret" in code
    timed = json.loads((folder / OWN / "compile.json").read_text())["pass_seconds"]
    assert "mine.unroll_loops" in [each["pass"] for each in timed]


def test_only_the_list_with_the_pass_records_workloads(folder):
    with (folder / OWN / "workloads.csv").open() as file:
        assert [list(row.values())[1:] for row in csv.DictReader(file)] == [
            ["1", "1", "10", "32", "1"]
        ]
    assert not (folder / BASE / "workloads.csv").exists()


@pytest.mark.parametrize(
    ("file", "rule", "count"), [("mine.py", "compile", 1), ("my_net.py", "export", 1)]
)
def test_editing_a_users_file_reruns_what_used_it(folder, file, rule, count):
    text = (folder / file).read_text()
    (folder / file).write_text(text + "# edited\n")
    try:
        assert jobs(sweep(folder, *ARGUMENTS, "--", "--dry-run"))[rule] == count
    finally:
        (folder / file).write_text(text)


def test_compile_builds_the_list_with_the_kernel_and_not_its_base(folder):
    result = run(folder, "bitsweep", "compile", "my-module", "--passes", "own", "dump_ir=true")
    assert result.returncode == 0 and f"{OWN}/model.so (checked" in result.stdout, result.stdout


def test_snakemakes_own_report_has_the_captions(folder):
    sweep(folder, *ARGUMENTS, "--", "--report", "snakemake.html")
    text = (folder / "snakemake.html").read_text()
    assert "fastest combination" in text and "tradeoff" in text


def test_a_wrong_kernel_fails_its_row_and_no_other(folder):
    text = (folder / "mine.py").read_text()
    (folder / "faulty.py").write_text(text.replace("a[i, k] * b[k, j]", "a[i, k] * b[k, 9 - j]"))
    listed = "base: O3\nadd:\n  - {_target_: faulty.matmul, level: kernel}\n"
    (folder / "config/pass_list/faulty.yaml").write_text(listed)
    assert run(folder, "bitsweep", "run", *ARGUMENTS, "passes=[faulty]").returncode == 1
    base, faulty = summary(folder)
    assert (base["status"], base["checked_by"]) == ("ok", "kernels")
    assert faulty["status"] == "failed" and not faulty["latency_median_ms"]
    assert re.search(r"its kernel .* does not give what the ONNX nodes Gemm", faulty["reason"])
