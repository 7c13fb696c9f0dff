"""What a model does: the key `task` of its file, which its inputs and its library keep too."""

from typing import Any

from pydantic import model_validator

from bitsweep.support.settings import Settings

CUSTOM = "custom"


class StatedTask(Settings):
    """Written as a name alone, as `{name: NAME, KEY: VALUE}` or as `{_target_: CLASS}`.

    `classes` are names in the order of the outputs, or the file that lists them. Every other key
    goes into `options`, which the task itself validates.
    """

    name: str
    classes: tuple[str, ...] | str = ()
    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, value: object) -> object:
        if isinstance(value, str):
            return {"name": value}
        if not isinstance(value, dict) or "options" in value:
            return value
        named = {key: value[key] for key in ("name", "classes") if key in value}
        options = {key: option for key, option in value.items() if key not in named}
        return ({"name": CUSTOM} if "_target_" in options else {}) | named | {"options": options}

    def over(self, brought: "StatedTask | None") -> "StatedTask":
        """A model's file need only name the keys that it changes in its library's task."""
        if brought is None or brought.name != self.name:
            return self
        options = brought.options | self.options
        return StatedTask(name=self.name, classes=self.classes or brought.classes, options=options)
