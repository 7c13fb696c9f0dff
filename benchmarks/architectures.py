"""Compiles and verifies twenty families of models, from both of torch's exporters.

python benchmarks/architectures.py [FAMILY ...] [--work FOLDER] [--part 1/2]

The work folder keeps what torch exported, which a second run reuses, and the libraries.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from bitsweep.data.settings import Split
from bitsweep.measure.artifact import Artifact
from bitsweep.measure.verify import verify
from bitsweep.models.settings import Model
from bitsweep.quantize.driver import quantize_file
from bitsweep.quantize.settings import Precision
from bitsweep.results.compilation import Compilation
from bitsweep.results.measurements import Verification
from bitsweep.support.steplog import last_line
from bitsweep.sweep.config.config_files import bundle_root
from bitsweep.targets.settings import Target
from bitsweep.tasks.preprocess import preprocess

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from common import export_checked

from helpers.runtime import in_runtime

FAMILIES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "swin": ("timm:swin_tiny_patch4_window7_224", 96, {"img_size": 96}),
    "mobilevit": ("timm:mobilevit_xxs", 96, {}),
    "levit": ("timm:levit_128s", 112, {"img_size": 112}),
    "convnext": ("timm:convnext_atto", 64, {}),
    "shufflenet": ("torchvision:shufflenet_v2_x0_5", 64, {}),
    "ssdlite": ("torchvision:ssdlite320_mobilenet_v3_large", 160, {"weights_backbone": None}),
    "lraspp": ("torchvision:lraspp_mobilenet_v3_large", 64, {"weights_backbone": None}),
    "resnet": ("timm:resnet10t", 64, {}),
    "regnet": ("timm:regnety_002", 64, {}),
    "efficientnet": ("timm:tf_efficientnet_b0", 64, {}),
    "deit": ("timm:deit_tiny_patch16_224", 64, {"img_size": 64}),
    "ghostnet": ("timm:ghostnet_050", 64, {}),
    "poolformer": ("timm:poolformer_s12", 64, {}),
    "gmlp": ("timm:gmlp_ti16_224", 64, {"img_size": 64}),
    "squeezenet": ("torchvision:squeezenet1_1", 64, {}),
    "googlenet": ("torchvision:googlenet", 64, {"aux_logits": False, "init_weights": False}),
    "edgenext": ("timm:edgenext_xx_small", 64, {}),
    "xcit": ("timm:xcit_nano_12_p16_224", 64, {}),
    "pvt": ("timm:pvt_v2_b0", 64, {}),
    "efficientvit": ("timm:efficientvit_b0", 64, {}),
}
"""The smallest model of each family, the size of its input, and its arguments."""

EXPORTERS = ("torchscript", "dynamo")
PRECISIONS = ("fp32", "int8")
SPLITS = Split(name="check", count=4), Split(name="calibration", count=8, pooled=True)


def export(family: str, exporter: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (source := folder / "source.onnx").exists():
        from helpers import architectures

        name, size, arguments = FAMILIES[family]
        module = architectures.seed_weights(architectures.create(name, **arguments), size)
        architectures.export(module, size, exporter == "dynamo", source)
    export_checked(Model(source=str(source)), {}, folder / "model.onnx", folder / "model.json")
    for split in SPLITS:
        preprocess(folder / "model.json", split, {}, folder / f"{split.name}.json")


def onnx_of(precision: str, folder: Path) -> Path:
    return folder / ("model.onnx" if precision == "fp32" else f"{precision}/model.onnx")


def build(precision: str, folder: Path, target: Path) -> None:
    from bitsweep.compiler.emit.build import compile_model
    from helpers.compiling import bundled_plan

    (run := folder / precision).mkdir(exist_ok=True)
    source = onnx_of(precision, folder)
    if precision != "fp32":
        text = (bundle_root() / "config" / "precision" / f"{precision}.yaml").read_text()
        inputs = folder / "model.onnx", folder / "calibration.json"
        quantize_file(*inputs, Precision(**yaml.safe_load(text)), 1, source, run / "layers.csv")
    outputs = run / "model.so", run / "compile.json"
    compile_model(source, folder / "model.json", target, None, bundled_plan("O3"), 1, *outputs)


def check(precision: str, folder: Path, target: Path) -> str:
    """In a process with TVM's runtime only, as in a sweep."""
    run = folder / precision
    files = folder / "model.onnx", onnx_of(precision, folder), folder / "check.json", target
    in_runtime(verify, Artifact("tvm", run / "model.so", 1), *files, 1, run / "verify.json")
    share = Compilation.read(run / "compile.json").integer_share
    return f"{Verification.read(run / 'verify.json').status}, {share:.0f}% in integers"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=EXPORTERS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--work", type=Path, default=Path("results/architectures"))
    parser.add_argument("--part", default="1/1", help="K/N takes every Nth family, from the Kth")
    parser.add_argument("--verify-only", action="store_true", help="use the kept libraries")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"{unknown.pop()} is none of {', '.join(FAMILIES)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    part, parts = map(int, arguments.part.split("/"))
    families = (arguments.families or list(FAMILIES))[part - 1 :: parts]
    work, counts = arguments.work.resolve(), Counter[str]()
    work.mkdir(parents=True, exist_ok=True)
    if not (target := work / "target.json").exists():
        from bitsweep.measure.probe import probe

        probe(Target(cpu="host", threads=1), target)
    exported = set()
    for family, exporter, precision in product(families, arguments.exporters, arguments.precisions):
        started, folder = time.monotonic(), work / family / exporter
        try:
            if not arguments.verify_only:
                if folder not in exported:
                    export(family, exporter, folder)
                    exported.add(folder)
                build(precision, folder, target)
            outcome = check(precision, folder, target)
        except Exception as error:  # noqa: BLE001
            outcome = f"failed, {type(error).__name__}: {last_line(error)}"
        counts[outcome.partition(",")[0]] += 1
        seconds = time.monotonic() - started
        print(f"| {family} | {exporter} | {precision} | {outcome} | {seconds:.0f} s |", flush=True)
    print(dict(counts))
    return int(counts.keys() != {"ok"})


if __name__ == "__main__":
    sys.exit(main())
