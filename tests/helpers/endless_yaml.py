"""YAML past each limit, and how the refusal names it."""

ALIASES = "a0: &a0 [1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{','.join([f'*a{n}'] * 9)}]\n" for n in range(9)
)
ENDLESS = {
    "brackets": ("cpu: " + "[" * 5000 + "]" * 5000, "limit of 20 levels"),
    "anchor": ("cpu: &a [*a]", "the anchor a holds itself"),
    "aliases": (ALIASES, "limit of 10,000 values"),
    "bytes": ("#" * 2_000_000, "limit of 1,000,000 bytes"),
}
