"""From a pass list as it is written to the plan that the compiler follows, or why it cannot be."""

import importlib.util
import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from bitsweep.compiler.settings import (
    OPTIONAL_PASSES,
    PLACES,
    Extra,
    Level,
    OwnArguments,
    PassEntry,
    PassList,
    PassPlan,
)
from bitsweep.support.errors import BitsweepError, ConfigError, nearest, require_known
from bitsweep.support.user_code import code_state
from bitsweep.sweep.config.compose import validated

_ORDER = list(PLACES)
_TVM_LEVELS: dict[str, Level] = {"relax": "graph", "tirx": "tir", "s_tir": "tir"}
_DEFINITION = re.compile(r"^(?:def|class) ([A-Z]\w+)", re.MULTILINE)
_INHERITED = ("opt_level", "required", "disabled", "vm")


@cache
def tvm_passes() -> tuple[str, ...]:
    """Read from TVM's source, as importing it would take seconds."""
    spec = importlib.util.find_spec("tvm")
    root = Path(spec.origin or "").parent if spec else Path()
    return tuple(
        f"{package}.{name}"
        for package in _TVM_LEVELS
        for file in sorted((root / package / "transform").glob("*.py"))
        for name in _DEFINITION.findall(file.read_text(encoding="utf-8"))
    )


def resolve_pass_list(
    name: str,
    lists: Mapping[str, PassList],
    derived: Sequence[str] = (),
    errors: Mapping[str, ConfigError] | None = None,
) -> PassPlan:
    """`errors` says why a file is not among the `lists`."""
    pass_list, where = lists[name], f"config/pass_list/{name}.yaml"
    if name in derived:
        raise ConfigError(f"{where}: base: {' is based on '.join([*derived, name])}.")
    plan = PassPlan(passes=())
    if pass_list.base:
        if error := (errors or {}).get(f"pass_list/{pass_list.base}"):
            raise error
        require_known(f"{where}: base", pass_list.base, lists)
        plan = resolve_pass_list(pass_list.base, lists, [*derived, name], errors)
    _require_order(
        where, [entry.label for entry in pass_list.passes or () if entry.label in OPTIONAL_PASSES]
    )
    place = "start"
    for entry in pass_list.passes or ():
        plan, place = _with(plan, entry, place, f"{where}: passes")
    for removed in pass_list.remove:
        extras = tuple(extra for extra in plan.extras if extra.name != removed)
        require_known(
            f"{where}: remove",
            removed,
            [*plan.passes, *(extra.name for extra in plan.extras)] or ["nothing"],
        )
        plan = plan.model_copy(
            update={"passes": tuple(p for p in plan.passes if p != removed), "extras": extras}
        )
    for entry in pass_list.add:
        plan, _ = _with(plan, entry, None, f"{where}: add")
    _require_tvm_names(where, pass_list)
    settings = {
        key: getattr(pass_list, key) for key in _INHERITED if key in pass_list.model_fields_set
    }
    return plan.model_copy(update=settings)


def with_users_code(name: str, plan: PassPlan) -> PassPlan:
    named = [{"_target_": extra.name, **extra.args} for extra in plan.extras if extra.is_users]
    try:
        return plan.model_copy(update={"code": code_state(named)})
    except BitsweepError as error:
        raise ConfigError(f"config/pass_list/{name}.yaml: {error}") from error


def _require_order(where: str, names: Sequence[str]) -> None:
    for first, second in pairwise(names):
        if _ORDER.index(first) >= _ORDER.index(second):
            reason = (
                "runs only once"
                if first == second
                else f"must come after {second}: it {PLACES[first]}"
            )
            ordered = ", ".join(name for name in OPTIONAL_PASSES if name in names)
            raise ConfigError(
                f"{where}: passes: {first} {reason}. Write them in this order: {ordered}."
            )


def _require_tvm_names(where: str, pass_list: PassList) -> None:
    known = (
        {spelling for name in tvm_passes() for spelling in (name, name.partition(".")[2])}
        if pass_list.required or pass_list.disabled
        else set()
    )
    for name in (*pass_list.required, *pass_list.disabled):
        if name not in known:
            raise ConfigError(
                f"{where}: TVM has no pass {name!r}. The nearest is {nearest(name, known)!r}."
            )


def _with(
    plan: PassPlan, entry: PassEntry, previous: str | None, where: str
) -> tuple[PassPlan, str]:
    """`previous` is the place of the entry before, in an ordered list."""
    name = entry.label
    if name in OPTIONAL_PASSES:
        if entry.before or entry.after or entry.level:
            raise ConfigError(f"{where}: {name} has a fixed place, as it {PLACES[name]}.")
        if previous and _ORDER.index(previous) > _ORDER.index(name):
            raise ConfigError(f"{where}: {name} cannot follow what is placed after {previous}.")
        if entry.args and name not in OwnArguments.model_fields:
            raise ConfigError(f"{where}: {name} takes no arguments.")
        values = plan.args.model_dump() | ({name: entry.args} if entry.args else {})
        passes = tuple(optional for optional in OPTIONAL_PASSES if optional in (*plan.passes, name))
        return plan.model_copy(
            update={"passes": passes, "args": validated(OwnArguments, values, f"{where}: ")}
        ), name
    if not entry.target and name not in tvm_passes():
        closest = nearest(name, [*OPTIONAL_PASSES, *tvm_passes()])
        raise ConfigError(
            f"{where}: {name!r} is unknown. The nearest is {closest!r}; `bitsweep list passes` "
            "shows all."
        )
    level = (entry.level or "graph") if entry.target else _TVM_LEVELS[name.partition(".")[0]]
    place = _place(entry, level, previous, where)
    extra = Extra(name=name, is_users=bool(entry.target), level=level, after=place, args=entry.args)
    return plan.model_copy(update={"extras": (*plan.extras, extra)}), place


def _place(entry: PassEntry, level: Level, previous: str | None, where: str) -> str:
    place = previous or ("schedule_generic" if level == "tir" else "start")
    if entry.after:
        require_known(f"{where}: after", place := entry.after, _ORDER)
    elif entry.before:
        require_known(f"{where}: before", entry.before, _ORDER[1:])
        place = _ORDER[_ORDER.index(entry.before) - 1]
    if level == "tir" and _ORDER.index(place) < _ORDER.index("emit_kernels"):
        raise ConfigError(
            f"{where}: {entry.label} works on TIR, and there is none after {place}. Place it after "
            "emit_kernels, or after legalize to see TVM's functions too."
        )
    if level == "kernel" and place != "start":
        raise ConfigError(
            f"{where}: {entry.label} is a kernel generator, and must see the operators before "
            "select_kernels takes them. Put it first."
        )
    return place
