"""The examples and links in the manual."""

import re
import shlex

from bitsweep.sweep.config.config_files import bundle_root

PAGES = [
    bundle_root() / "README.md",
    bundle_root() / "CHANGELOG.md",
    *sorted((bundle_root() / "docs").glob("*.md")),
]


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


def without_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", without_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    """The page's links that name no file, or no heading in it. Web addresses are not followed."""
    prose = re.sub(r"`[^`]*`", "", without_blocks(page))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken
