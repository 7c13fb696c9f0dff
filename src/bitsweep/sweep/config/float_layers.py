"""The key `float_layers`: for one model, a further precision with some of its layers in float."""

import glob
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from bitsweep.quantize.settings import Precision
from bitsweep.results.summary import FloatLayers
from bitsweep.support.errors import ConfigError, require_known
from bitsweep.sweep.config.overrides import quoted

KEY = "float_layers"
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def require_usable(
    entries: Sequence[FloatLayers], models: Collection[str], precisions: Mapping[str, Precision]
) -> None:
    seen: dict[tuple[str, str], FloatLayers] = {}
    for entry in entries:
        require_known(f"{KEY}.model", entry.model, models)
        require_known(f"{KEY}.precision", entry.precision, precisions)
        if not precisions[entry.precision].is_quantized:
            raise ConfigError(f"{KEY}: {entry.precision} rounds no layer. Name one such as int8.")
        if entry.name in precisions or seen.setdefault((entry.model, entry.name), entry) != entry:
            raise ConfigError(
                f"{KEY}: two precisions of {entry.model} would be called {entry.name}. Give one "
                "of them a file under config/precision/, with a name of its own."
            )


def with_float_layers(precision: Precision, patterns: Sequence[str]) -> Precision:
    """They come last, since later patterns win."""
    others = {key: layer for key, layer in precision.layers.items() if key not in patterns}
    return precision.model_copy(update={"layers": others | dict.fromkeys(patterns, Precision())})


def pattern_for(layer: str) -> str:
    """The wildcard that matches this name, in characters that survive copying from a terminal."""
    return _UNPRINTABLE.sub("?", glob.escape(layer))


def command_with(command: str, entries: Sequence[FloatLayers]) -> str:
    """A sweep's shell command, with these entries in place of its own."""
    items = [
        f"{{model:{_value(entry.model)},precision:{_value(entry.precision)},"
        f"layers:[{','.join(map(_value, entry.layers))}]}}"
        for entry in entries
    ]
    words = shlex.split(command) or ["bitsweep", "run"]
    others = [word for word in words if word.partition("=")[0].lstrip("+~") != KEY]
    return shlex.join([*others, f"{KEY}=[{','.join(items)}]"])


def _value(text: str) -> str:
    """Double quotes need no escaping inside the shell's single ones."""
    return quoted(text, '"')
