"""An edit to any file behind a user's model changes the settings of its export."""

import subprocess
import sys

import pytest

from bitsweep.sweep.config.resolve import resolve_sweep


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def export_settings():
    return resolve_sweep(["models=[mine]"]).model("mine").export_settings()


@pytest.mark.parametrize(
    ("imports", "edited"),
    [
        ("import torch, widths", "widths.py"),
        ("import os; import widths as w", "widths.py"),
        ("try: import widths\nexcept ImportError: pass", "widths.py"),
        ("from parts import a, \\\n    widths", "parts/widths.py"),
        ("import importlib\nimportlib.import_module('parts.widths')", "parts/widths.py"),
        ("import elsewhere", "on-path/elsewhere.py"),
        ("from parts.inner import block", "parts/widths.py"),
    ],
)
def test_an_imported_file_counts_and_no_other(tmp_path, monkeypatch, imports, edited):
    files = {
        "config/model/mine.yaml": "module: {_target_: net.Net}",
        "net.py": f'{imports}\n"""\nimport unused\n"""',
        "parts/inner/block.py": "def f(): from .. import widths",
    }
    write(tmp_path, files | {edited: "WIDTH = 1", "unused.py": ""})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "on-path")
    before = export_settings()
    write(tmp_path, {edited: "WIDTH = 2"})
    after = export_settings()
    write(tmp_path, {"unused.py": "WIDTH = 2"})
    assert before != after == export_settings()


def test_files_that_only_running_the_code_shows_are_noted(tmp_path):
    net = (
        "import json, sys\nsys.path.append('lib')\nsizes = __import__('siz' + 'es')\n"
        "json.load(open('widths.json'))\nopen('log.txt', 'w').close()\n"
        "def forward(): __import__('la' + 'te')"
    )
    write(tmp_path, {"net.py": net, "lib/sizes.py": "", "late.py": "", "widths.json": "[8]"})
    script = """
from bitsweep.support.user_code import loading
from bitsweep.support.user_files import used_files
with loading("net"):
    import net
net.forward()
print(*used_files())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == ["late.py", "lib/sizes.py", "net.py", "widths.json"]
