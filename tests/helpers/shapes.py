"""Seeded draws of convolutions, and of the choices that compute them."""

KINDS = ["plain", "winograd", "pointwise", "stem", "grouped", "depthwise", "in registers"]


def draw_convolution(rng, kind):
    """Return the input's shape, the weights' shape and the attributes."""

    def pair(low, high):
        return rng.integers(low, high + 1, 2).tolist()

    inputs, outputs, group = int(rng.integers(5, 100)), int(rng.integers(1, 70)), 1
    size, strides, dilations, pads = pair(1, 4), pair(1, 3), pair(1, 2), pair(0, 2) + pair(0, 2)
    if kind in ("winograd", "in registers"):
        size, strides, dilations = [3, 3], [1, 1], [1, 1]
    elif kind == "pointwise":
        size, strides, dilations, pads = [1, 1], [1, 1], [1, 1], [0] * 4
    elif kind == "stem":
        inputs, size, dilations = int(rng.integers(1, 5)), pair(1, 7), [1, 1]
    elif kind == "grouped":
        group = int(rng.integers(2, 7))
        inputs, outputs = (group * count for count in pair(1, 20))
    elif kind == "depthwise":
        outputs, group, size = inputs, inputs, pair(1, 7)
    space = [(k - 1) * d + extra for k, d, extra in zip(size, dilations, pair(1, 18), strict=True)]
    attributes = {"strides": strides, "pads": pads, "dilations": dilations, "group": group}
    return [int(rng.integers(1, 4)), inputs, *space], [outputs, inputs // group, *size], attributes


def any_choice(rng, kind):
    def choose(choices):
        wanted = [c for c in choices if (c.algorithm == "winograd") == (kind == "winograd")]
        if kind in ("bit-serial", "winograd-bytes"):
            wanted = [c for c in choices if c.algorithm == kind]
        if kind == "in registers":
            wanted = [c for c in choices if getattr(c, "in_registers", False)]
        return (wanted or choices)[rng.integers(len(wanted or choices))]

    return choose
