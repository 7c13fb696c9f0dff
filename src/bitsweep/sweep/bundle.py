"""Finds the Snakefile, workflow, profiles and configuration that come with the package."""

from pathlib import Path


def bundle_root() -> Path:
    """Inside the package when it was installed from a wheel, or else the checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "bundle" if (package / "bundle").is_dir() else package.parents[1]
