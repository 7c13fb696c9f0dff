"""Layer norm and RMS norm, in the ways that exporters spell them out."""

import numpy as np


def spelled_norm(
    g, x, shape, axis, centres=True, subtracts_twice=False, inverts=False, multiplies=False, power=2
):
    def mean(value):
        return g("ReduceMean", value, g.constant([axis], "int64"))

    first = second = x
    if centres:
        first = g("Sub", x, average := mean(x))
        second = g("Sub", x, average) if subtracts_twice else first
    square = g("Mul", first, first) if multiplies else g("Pow", first, power)
    root = g("Sqrt", g("Add", mean(square), 0.01))
    normal = g("Mul", second, g("Reciprocal", root)) if inverts else g("Div", second, root)
    sizes = [shape[axis], *[1] * (len(shape) - axis % len(shape) - 1)]
    gain, shift = np.random.default_rng(0).normal(size=(2, *sizes))
    return g("Add", g("Mul", gain, normal), shift)
