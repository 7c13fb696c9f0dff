"""Few files outside the backends, the targets and the runtimes ask whether a target is a GPU."""

import ast
import re
from pathlib import Path

import pytest

import bitsweep

MOST_FILES = 5
GPU_WORD = re.compile(r"(\w+_)?(cuda|gpu)", re.IGNORECASE)
EXEMPT = (
    *("compiler/backends/", "targets/", "runtimes/"),
    # They are reached only for a GPU.
    *("compiler/emit/cuda/", "ship/cuda.py"),
    # It asks where torch can train, whatever the target is.
    "quantize/methods/reconstruction/",
)


def word_of(node):
    match node:
        case ast.Attribute(attr=word) | ast.Name(id=word, ctx=ast.Load()) | ast.Constant(str(word)):
            return word
    return ""


def asks(source):
    """Every use of such a word counts, except as an argument that is only passed on."""
    nodes = list(ast.walk(ast.parse(source)))
    passed_on = set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if word_of(call.func) not in ("bool", "getattr", "isinstance", "startswith"):
            for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
                passed_on.update(argument.elts if isinstance(argument, ast.Set) else [argument])
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return any(
        GPU_WORD.fullmatch(word)
        for node in nodes
        if node not in passed_on and (word := word_of(node))
        if node not in called or word.startswith(("is_", "has_")) or "_" not in word
    )


@pytest.fixture(scope="module")
def sources():
    root = Path(bitsweep.__file__).parent
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.py")}


def require_few(sources):
    mentioning = (name for name, text in sources.items() if re.search("(?i)cuda|gpu", text))
    asking = [name for name in mentioning if not name.startswith(EXEMPT) and asks(sources[name])]
    assert len(asking) <= MOST_FILES, f"Ask the backend what it can do instead: {sorted(asking)}"


def test_at_most_five_files_ask_and_one_more_is_noticed(sources):
    require_few(sources)
    with pytest.raises(AssertionError, match="planted"):
        require_few({**sources, "measure/planted.py": "if probed.cuda: pass"})


@pytest.mark.parametrize(
    "question",
    [
        "x = context.is_gpu",
        "name = hardware.gpu or hardware.cpu",
        "x = target.kind.name == 'cuda'",
        "work(bool(probed.cuda))",
        "x = {'llvm': one, 'cuda': other}[kind]",
        "x = 1 if device.gpu() else 2",
    ],
)
def test_every_way_of_asking_counts(question):
    assert asks(question) and not asks("find_gpu(probed.cuda)")
