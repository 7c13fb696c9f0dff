"""bitsweep init: copies the configuration and the cluster profiles here, to edit."""

from argparse import Namespace
from pathlib import Path

from bitsweep.support.files import write_text
from bitsweep.sweep.config.config_files import bundle_root, config_files


def main(options: Namespace) -> int:
    root, copied, kept = bundle_root(), 0, 0
    for folder in ("config", *(f"profiles/{name}" for name in ("slurm", "lsf", "cluster"))):
        for file in sorted((root / folder).rglob("*.yaml")):
            relative = Path(file.relative_to(root))
            if relative.stem in config_files(relative.parent):
                kept += 1
            else:
                write_text(relative, file.read_text(encoding="utf-8"))
                copied += 1
    yours = f" Kept {kept} of yours as they are." if kept else ""
    print(f"Copied {copied} files to ./config and ./profiles.{yours}")
    return 0
