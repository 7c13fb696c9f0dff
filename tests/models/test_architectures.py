"""Real architectures from torch's exporters. benchmarks/architectures.py has twenty families."""

import onnx
import pytest

from helpers import architectures
from helpers.precisions import bundled
from helpers.verifying import Row

SWIN = {"img_size": 40, "embed_dim": 16, "depths": (2, 1), "num_heads": (1, 2), "window_size": 4}
CONVNEXT = {"depths": (1, 1, 1, 1), "dims": (16, 16, 24, 32)}


@pytest.mark.parametrize(
    ("name", "size", "arguments", "dynamo", "precision"),
    [
        ("timm:swin_tiny_patch4_window7_224", 40, SWIN, False, "int8"),
        ("timm:convnext_atto", 32, CONVNEXT, True, "int8"),
        ("torchvision:shufflenet_v2_x0_5", 32, {}, False, None),
    ],
    ids=["swin", "convnext", "shufflenet"],
)
def test_it_compiles_and_verifies(tmp_path, name, size, arguments, dynamo, precision):
    module = architectures.seed_weights(architectures.create(name, **arguments), size)
    architectures.export(module, size, dynamo, path := tmp_path / "exported.onnx")
    row = Row(onnx.load(path), tmp_path, precision and bundled(precision))
    result = row.compile().verify()
    assert result["method"] == "kernels" and result["confirmed_results"] and not result["notes"]
