"""Models with seeded weights, for a machine that reaches no model hub."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

MODELS: dict[str, dict[str, Any]] = {
    "seeded-resnet50": {"source": "timm:resnet50", "pretrained": False},
    "seeded-mobilenetv2": {"source": "timm:mobilenetv2_100", "pretrained": False},
    "seeded-vit-s": {"source": "timm:vit_small_patch16_224", "pretrained": False},
    "seeded-bert-base": {
        "module": {
            "_target_": "transformers.BertModel",
            "config": {"_target_": "transformers.BertConfig"},
        },
        "inputs": {"input_ids": {"shape": [1, 128], "dtype": "int64"}},
    },
}
LITTLE_DATA = "dataset=sample", "calibration.count=2"
"""Overrides for rows that are not scored."""


def enter_project(folder: Path, targets: Mapping[str, Mapping[str, Any]]) -> None:
    """Makes it the current folder, with these models and targets beside the bundled ones."""
    for group, files in ("model", MODELS), ("target", targets):
        (folder / "config" / group).mkdir(parents=True, exist_ok=True)
        for name, settings in files.items():
            (folder / "config" / group / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    os.chdir(folder)
