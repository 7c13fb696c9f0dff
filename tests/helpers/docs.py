"""The examples in the manual."""

import re
import shlex

from bitsweep.sweep.config.config_files import bundle_root

PAGES = [bundle_root() / "README.md", *sorted((bundle_root() / "docs").glob("*.md"))]


def blocks(page, *languages):
    return re.findall(
        rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )


def write_example_files(page, folder):
    """Each block that starts with a comment holding its path."""
    for text in blocks(page, "yaml", "python"):
        if match := re.match(r"# (\S+\.(?:yaml|py))\n", text):
            (folder / match[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / match[1]).write_text(text)


def commands(page):
    """The arguments of each bitsweep command."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("bitsweep ")]
