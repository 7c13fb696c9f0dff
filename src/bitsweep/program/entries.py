"""A model is a module's public Relax functions, and the state that they declare."""

import tvm
from tvm import relax

_STATE = "bitsweep.state"


def entries_of(module: tvm.IRModule) -> list[str]:
    """`main` is the first."""
    names = (
        var.name_hint
        for var, function in module.functions_items()
        if isinstance(function, relax.Function) and "global_symbol" in function.attrs
    )
    return sorted(names, key=lambda name: (name != "main", name))


def with_states(function: relax.Function, *names: str) -> relax.Function:
    """Declares these parameters as states, which it may change in place.

    Entries share a state by its name. A library's function `new_NAME` allocates one.
    """
    return function.with_attr(_STATE, list(names))


def states_in(function: relax.Function) -> list[relax.Var]:
    names = set(map(str, function.attrs.get(_STATE, ())))
    return [parameter for parameter in function.params if parameter.name in names]


def states_of(module: tvm.IRModule) -> dict[str, relax.TensorType]:
    """Each has one type, of fixed sizes."""
    types: dict[str, relax.TensorType] = {}
    for entry in entries_of(module):
        for state in states_in(module[entry]):
            if types.setdefault(state.name, state.ty) != state.ty:
                raise TypeError(f"{entry} gives the state {state.name} a type of its own")
    return types


def state_allocators(module: tvm.IRModule) -> tvm.IRModule:
    """They write nothing, so memory is used only as a state fills."""
    builder = relax.BlockBuilder()
    for name, state in states_of(module).items():
        with builder.function(f"new_{name}", [], {"relax.force_pure": True}):
            tensor = relax.op.builtin.alloc_tensor(state.shape, str(state.dtype.dtype), 0)
            builder.emit_func_output(builder.emit(tensor))
    return builder.get()
