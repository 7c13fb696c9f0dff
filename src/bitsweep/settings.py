"""The settings that steps take. Each is validated, and an unknown key is an error."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from bitsweep.hardware import architecture_of


def _reject_booleans(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed, not true or false")  # noqa: TRY004 (pydantic's way)
    return value


Count = Annotated[int, BeforeValidator(_reject_booleans), Field(ge=1)]
Whole = Annotated[int, BeforeValidator(_reject_booleans), Field(ge=0)]
Seconds = Annotated[float, BeforeValidator(_reject_booleans), Field(ge=0, allow_inf_nan=False)]
_Item = TypeVar("_Item")
Several = Annotated[
    tuple[_Item, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    AfterValidator(lambda items: tuple(dict.fromkeys(items))),
]
"""A list without repeats, or one item alone."""
Family = Literal["int8", "bf16", "mixed", "source", "other"]
_Finite = Annotated[float, Field(allow_inf_nan=False)]
_Positive = Annotated[_Finite, Field(gt=0)]


ImageLayout = Literal["nchw", "nhwc"]
LIBRARIES = ("timm", "torchvision", "hf")
_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _square(value: object) -> object:
    return (value, value) if isinstance(value, int) else value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Preprocessing(Settings):
    """How an image becomes an input. The defaults are ImageNet's.

    `size` is for a model that leaves it open. `mean` and `std` are in the `channel_order`, for
    pixels from 0 to `pixel_range`. `first_class` is the output of ImageNet's class 0. A
    `crop` over 1 pads. Libraries differ in how they round the resized length and the crop's offset.
    """

    size: Annotated[tuple[Count, Count] | None, BeforeValidator(_square)] = None
    layout: Annotated[ImageLayout | None, _ANY_CASE] = None
    channel_order: Annotated[Literal["rgb", "bgr"], _ANY_CASE] = "rgb"
    pixel_range: Annotated[Literal[1, 255], BeforeValidator(_reject_booleans)] = 1
    first_class: Whole | None = None
    crop: _Positive = Field(default=0.875, le=2)
    crop_rounding: Annotated[Literal["nearest", "down"], _ANY_CASE] = "nearest"
    resize_rounding: Annotated[Literal["nearest", "down"], _ANY_CASE] = "down"
    crop_mode: Annotated[Literal["center", "squash"], _ANY_CASE] = "center"
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic", "lanczos"], _ANY_CASE] = (
        "bilinear"
    )
    mean: tuple[_Finite, _Finite, _Finite] = (0.485, 0.456, 0.406)
    std: tuple[_Positive, _Positive, _Positive] = (0.229, 0.224, 0.225)


class Layer(Settings):
    """One convolution. `input` is its channels, height and width."""

    input: tuple[Count, Count, Count]
    outputs: Count
    kernel: tuple[Count, Count]
    stride: tuple[Count, Count] = (1, 1)
    padding: tuple[Whole, Whole] = (0, 0)
    dilation: tuple[Count, Count] = (1, 1)
    groups: Count = 1
    bias: bool = True
    activation: Literal["none", "relu", "relu6", "silu", "hard_swish", "gelu"] = "none"

    @model_validator(mode="after")
    def _fits(self) -> Layer:
        if self.input[0] % self.groups or self.outputs % self.groups:
            raise ValueError("groups must divide both the input channels and the outputs")
        axes = zip(self.input[1:], self.kernel, self.padding, self.dilation, strict=True)
        if any((taps - 1) * step >= size + 2 * margin for size, taps, margin, step in axes):
            raise ValueError("the kernel is larger than the padded input; add padding")
        return self


class Input(Settings):
    """One argument of a torch module, with the batch first."""

    shape: tuple[Count, ...] = Field(min_length=1)
    dtype: Literal["float32", "int64", "int32", "uint8", "bool"] = "float32"

    @model_validator(mode="before")
    @classmethod
    def _shape_alone(cls, value: object) -> object:
        return {"shape": value} if isinstance(value, list | tuple) else value


class Model(Settings):
    """`source` is LIBRARY:NAME, the path of an ONNX file, or the word layer or module.

    Keys set in `preprocessing` replace the model's own, and `data` the sweep's data set.
    """

    source: str = "module"
    pretrained: bool = True
    preprocessing: Preprocessing = Preprocessing()
    layer: Layer | None = None
    module: dict[str, Any] | None = None
    inputs: dict[str, Input] | None = None
    checkpoint: str | None = None
    data: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _target_is_nested(cls, value: object) -> object:
        if isinstance(value, dict) and "_target_" in value:
            raise ValueError("put `_target_` and its arguments under the key `module`")
        return value

    @model_validator(mode="after")
    def _source_has_its_settings(self) -> Model:
        if (self.source == "layer") != (self.layer is not None):
            raise ValueError("`source: layer` and the key `layer` go together")
        if (self.source == "module") != isinstance((self.module or {}).get("_target_"), str):
            raise ValueError("give either `source`, or `module` with a `_target_`")
        if self.inputs and not self.module:
            raise ValueError("`inputs` describes a `module`; other models take `shapes`")
        if self.checkpoint and (self.is_file or self.library == "hf"):
            raise ValueError("`checkpoint` is for a module, or a timm or torchvision model")
        return self

    @property
    def library(self) -> str | None:
        return library_of(self.source)

    @property
    def name_in_library(self) -> str:
        return self.source.partition(":")[2]

    @property
    def is_file(self) -> bool:
        return not (self.library or self.layer or self.module)


def library_of(source: str) -> str | None:
    prefix, _, name = source.partition(":")
    return prefix if name and prefix in LIBRARIES else None


class Rpc(Settings):
    """A TVM RPC server or, with a `key`, a tracker. `patience` is the seconds to wait for it."""

    host: str
    port: Annotated[Count, Field(le=65535)] = 9090
    key: str | None = None
    patience: Seconds = 60

    def __str__(self) -> str:
        return f"{self.host}:{self.port}" + (f" (key {self.key})" if self.key else "")


class Placement(Settings):
    """Where a cluster runs the target's jobs."""

    partition: str | None = Field(default=None, pattern=r"^[\w.,@-]+$")
    constraint: str | None = Field(default=None, pattern=r"^[\w.,&|*=()\[\]-]+$")
    gpus: Whole = 0


class Target(Settings):
    """`cpu` is host or an LLVM name, and `cuda` a GPU's architecture or native.

    `threads` replaces the sweep's. `qemu` names the CPU to emulate where the real one is absent.
    """

    cpu: str
    triple: str | None = Field(default=None, pattern=r"^[\w.]+(-[\w.]+)+$")
    attributes: tuple[Annotated[str, Field(pattern=r"^[+-][\w.-]+$")], ...] = ()
    linker: str | None = None
    threads: Count | None = None
    cuda: str | None = Field(default=None, pattern=r"^(native|sm_\d+[a-z]?)$")
    rpc: Rpc | None = None
    qemu: str | None = None
    emulated_inputs: Count = 16
    cluster: Placement = Placement()

    @model_validator(mode="after")
    def _is_reached_one_way(self) -> Target:
        if self.qemu and (self.rpc or self.cuda):
            raise ValueError("`qemu` goes with neither `rpc` nor `cuda`")
        if self.qemu and architecture_of(self.triple or "none") != "aarch64":
            raise ValueError("`qemu` needs an aarch64 `triple`, as only that has a TVM runtime")
        return self


Bits = Annotated[Literal[1, 2, 3, 4, 5, 6, 7, 8, 16], BeforeValidator(_reject_booleans)]


class Numbers(Settings):
    """A number format, and how the range of an integer one is chosen."""

    bits: Bits
    format: Literal["integer", "float", "bfloat"] = "integer"
    symmetric: bool
    range: Literal["minmax", "percentile", "mse", "entropy", "fixed"] = "mse"
    percentile: float = Field(99.99, gt=50, le=100)
    scale: Annotated[float, Field(ge=1e-30, le=1e30)] | None = None

    @model_validator(mode="after")
    def _scale_goes_with_fixed(self) -> Numbers:
        if (self.range == "fixed") != (self.scale is not None):
            raise ValueError("`range: fixed` and the key `scale` go together")
        if self.format != "integer" and self.range != "mse":
            raise ValueError("only integers have a range; remove that key")
        return self


class Weights(Numbers):
    symmetric: bool = True
    per_channel: bool = True
    group_size: Annotated[Count, Field(multiple_of=16)] | None = None
    rounding: Literal["nearest", "compensated"] = "nearest"
    pair_limit: bool = True
    bias_correction: bool = True

    @model_validator(mode="after")
    def _exists(self) -> Weights:
        if self.format != "integer":
            if self.bits != 16 and (self.format, self.bits) != ("float", 8):
                raise ValueError("float weights have 16 or 8 bits, and bfloat ones 16")
            if self.group_size or self.rounding != "nearest" or not self.symmetric:
                raise ValueError("group_size, rounding and symmetric are for integer weights")
        if self.group_size and (self.bits > 8 or not self.per_channel or self.range == "entropy"):
            raise ValueError(
                "groups need at most 8 bits, per_channel, and a range other than entropy"
            )
        return self


class Activations(Numbers):
    symmetric: bool = False

    @model_validator(mode="after")
    def _exists(self) -> Activations:
        if self.format != "integer" and self.bits != 16:
            raise ValueError("float and bfloat activations have 16 bits")
        return self


class Mixed(Settings):
    """`limit` is in points of top-1. `widths` are pairs of weight and activation bits."""

    aim: Literal["latency", "size"] = "latency"
    limit: Seconds = 1.0
    widths: Several[tuple[Bits, Bits]] = Field(
        ((16, 16), (8, 8), (4, 8), (3, 8), (2, 8)), min_length=1
    )


class Precision(Settings):
    """Without weights the model is compiled as it is: float or, with `source`, quantized."""

    weights: Weights | None = None
    activations: Activations | None = None
    first_and_last_bits: Literal[8, 16] | None = None
    equalize: bool = False
    embeddings: bool = False
    smoothing: Annotated[float, BeforeValidator(_reject_booleans), Field(ge=0, le=1)] | None = None
    mixed: Mixed | None = None
    source: bool = False

    @model_validator(mode="after")
    def _fits_together(self) -> Precision:
        if self.weights is None:
            if self.model_dump(exclude={"source"}, exclude_defaults=True):
                raise ValueError("the other keys need `weights`")
            return self
        if self.source:
            raise ValueError("`source: true` takes no other keys")
        is_integer = self.weights.format == "integer"
        if self.has_integer_activations and (not is_integer or self.weights.group_size):
            raise ValueError("integer activations need integer weights without a group_size")
        if self.first_and_last_bits and not is_integer:
            raise ValueError("first_and_last_bits is for integer weights")
        if self.embeddings and not (is_integer and self.weights.bits <= 8):
            raise ValueError("`embeddings` needs integer weights of at most 8 bits")
        if self.mixed and not self.has_integer_activations:
            raise ValueError("`mixed` needs integer weights and activations")
        if is_integer and self.weights.bits > 8 and not self.has_integer_activations:
            raise ValueError("16-bit integer weights need integer activations; or use fp16")
        return self

    @property
    def is_quantized(self) -> bool:
        return self.weights is not None

    @property
    def has_integer_activations(self) -> bool:
        return self.activations is not None and self.activations.format == "integer"

    @property
    def family(self) -> Family:
        """What decides the steps of its rows, and the files of its baselines."""
        if self.weights is None:
            return "source" if self.source else "other"
        if self.mixed:
            return "mixed"
        widths = self.weights.bits, self.activations and self.activations.bits
        if self.has_integer_activations and widths in ((8, 8), (7, 8)):
            return "int8"
        is_bfloat = self.activations and self.weights.format == self.activations.format == "bfloat"
        return "bf16" if is_bfloat else "other"


class PassEntry(Settings):
    """One of our passes or TVM's by `name`, or a user's own by `_target_`."""

    name: str | None = None
    target: str | None = Field(default=None, alias="_target_")
    args: dict[str, Any] = Field(default_factory=dict)
    level: Literal["graph", "tir", "kernel"] | None = None
    before: str | None = None
    after: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_one_thing(self) -> PassEntry:
        if bool(self.name) == bool(self.target) or (self.before and self.after):
            raise ValueError(
                "give either `name` or `_target_`, and at most one of before and after"
            )
        return self

    @property
    def label(self) -> str:
        return self.name or self.target or ""


class PassList(Settings):
    """Either `passes` in their order, or a `base` list; then some are removed and some added."""

    passes: tuple[PassEntry, ...] | None = None
    base: str | None = None
    remove: Several[str] = ()
    add: tuple[PassEntry, ...] = ()
    opt_level: Annotated[Whole, Field(le=3)] = 2
    required: Several[str] = ()
    disabled: Several[str] = ()
    vm: Literal["bytecode", "compiled"] = "bytecode"

    @model_validator(mode="after")
    def _has_one_origin(self) -> PassList:
        if (self.passes is None) == (self.base is None):
            raise ValueError("give either `passes` or `base`")
        return self


class Dataset(Settings):
    """Without a `path`, the archive at `url` is downloaded."""

    path: str | None = None
    url: str | None = None
    checksum: str | None = Field(default=None, pattern="^(md5|sha256):[0-9a-f]+$")
    limit: Count | None = None
    seed: Whole = 0

    @model_validator(mode="after")
    def _download_is_checked(self) -> Dataset:
        if self.url and not self.checksum:
            raise ValueError("a url needs a checksum, such as sha256:HEX")
        return self


class Calibration(Settings):
    path: str | None
    count: Count


class Split(Settings):
    """Takes at most `count` images from `path`, or from the bundled sample.

    With `pooled`, the path is the data set, and a tenth of it is reserved for calibration.
    `fingerprint` changes with the files.
    """

    name: Literal["calibration", "evaluation", "check"]
    path: str | None = None
    count: int | None = None
    seed: int = 0
    pooled: bool = False
    fingerprint: str = ""


class Tuning(Settings):
    """`records` names files or folders of further records, which are only read."""

    seconds: Seconds
    trials: Whole
    searches: Several[Literal["generators", "metaschedule"]] = Field(("generators",), min_length=1)
    records: Several[str] = ()


class Report(Settings):
    """A row is accurate enough if it keeps `accuracy_limit` of the float model's score."""

    accuracy_limit: Annotated[Seconds, Field(le=1)] = 0.99
    least_snr_db: _Finite = 20


class Latency(Settings):
    rounds: Count
    seconds: Seconds
