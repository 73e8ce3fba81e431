"""Every option of a model's compilation and run, declared once: its name, type, default, help and parsing.

To add one, give it an entry in its group. The Python functions, the command line, sweeps, `torch.compile` and the
reference page all derive from the groups. `npulab --help` reads this module, so parsers import what they need late.
An entry's type is what a user may give. The compiler reads the parsed value from a field of `BuildOptions`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from numbers import Integral, Real
from os import PathLike
from pkgutil import resolve_name
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypedDict, TypeVar, Union, get_args, get_origin

from npulab.profiling.quantities import BYTES, quantity
from npulab.simulator.errors import InputError

if TYPE_CHECKING:
    from npulab.runtime.runtime import Runtime
    from npulab.simulator.hardware.device import Device

Choice = TypeVar("Choice", bound=StrEnum)
Parser: TypeAlias = Callable[[Any], object]
Groups: TypeAlias = Sequence[Sequence[int]]
MAX_EFFORT = 1000


class Unstated(int):
    """A default that can be told from the same number as a user gives it."""


@dataclass(frozen=True)
class Option:
    """An option's declaration. Its `name` and `hint` are those of the entry that it annotates."""

    help: str
    """The help text, in which `{}` stands for the default. That of a switch says what its flag does."""
    metavar: str | None = None
    default: Any = None
    parser: Parser = lambda value: value
    """Checks what a user gave, and returns it as the code takes it."""
    flag: str | None = ""
    """The command line's flag, by default spelt as the name is. With None, only Python has the option."""
    gather: Callable[[list[str]], object] | None = None
    """Joins the values of a flag that may be repeated into one."""
    holds_commas: bool = False
    """Whether commas belong to a value, so that a sweep must not split at them."""
    name: str = ""
    hint: Any = None

    @property
    def types(self) -> tuple[Any, ...]:
        return get_args(self.hint) if get_origin(self.hint) in (Union, UnionType) else (self.hint,)

    @property
    def kind(self) -> type:
        """The type as which text from the command line is read."""
        return next((kind for kind in (str, bool, int, float) if kind in self.types), str)

    def parse(self, value: Any) -> Any:
        """The value as the code takes it. Text is refused for a number or a switch, as "false" would be true."""
        import numpy as np

        if value is None and self.default is None:
            return None
        for kind, accepted, wanted in (
            (bool, (Integral, np.bool_), "True or False"),
            (int, Integral, "a whole number"),
            (float, Real, "a number"),
        ):
            if self.kind is kind and not isinstance(value, accepted):
                raise InputError(f"{self.name} must be {wanted}, got {value!r}")
        return self.parser(bool(value) if self.kind is bool else value)


def declared(*groups: type) -> dict[str, Option]:
    """The options of `groups`, by name."""
    found = {}
    for name, annotation in (entry for group in groups for entry in group.__annotations__.items()):
        hint, option = get_args(annotation)
        spelt = ("--no-" if option.default is True else "--") + name.replace("_", "-")
        flag = spelt if option.flag == "" else option.flag
        found[name] = replace(option, name=name, hint=hint, flag=flag, help=option.help.format(option.default))
    return found


def choose(kind: type[Choice], what: str, text: str) -> Choice:
    try:
        return kind(str(text).strip().lower())
    except ValueError:
        raise InputError(f"{what} must be one of {', '.join(kind)}, got {text!r}") from None


def _import(path: str) -> Any:
    """The object at `module:name` within npulab, imported now."""
    return resolve_name(f"npulab.{path}")


def _imported_parser(function: str) -> Parser:
    return lambda given: _import(function)(given)


def _one_of(enum: str, what: str) -> Parser:
    return lambda text: choose(_import(enum), what, text)


def _requiring(holds: Callable[[Any], bool], rule: str) -> Parser:
    def checked(value: object) -> object:
        if not holds(value):
            raise InputError(f"{rule}, got {value}")
        return value

    return checked


def _count(flag: str) -> Parser:
    return _requiring(lambda count: count >= 1, f"{flag} must be at least 1")


def _stage_layers(given: object) -> tuple[int, ...]:
    words = given.split(",") if isinstance(given, str) else map(str, _listed(given))
    with suppress(ValueError):
        if min(counts := tuple(map(int, words)), default=1) >= 1:
            return counts
    raise InputError(f"--stage-layers must list numbers of at least 1, as in 7,9,9,7, got {given!r}")


def _schedule(given: Any) -> object:
    if str(given).strip().lower() == "interleaved":
        raise InputError("any --schedule is interleaved by giving each stage several chunks; try --virtual-stages 2")
    return _one_of("compiler.parallel.schedules:ScheduleKind", "--schedule")(given)


def _listed(one_or_many: object) -> tuple[object, ...]:
    return tuple(one_or_many) if isinstance(one_or_many, list | tuple) else (one_or_many,)


def _names(names: Sequence[str] | str) -> tuple[str, ...]:
    if isinstance(names, str):
        return tuple(name.strip() for name in names.split(";") if name.strip())
    if not isinstance(names, Iterable):
        raise InputError(f'names are a list, or text such as "a;b"; got {names!r}')
    return tuple(names)


def _device(given: "str | PathLike[str] | Device") -> object:
    from npulab.simulator.hardware.device import Device, load_device

    return given if isinstance(given, Device) else load_device(given)


def _shapes(shapes: object) -> object:
    from npulab.compiler.frontend.shapes import parse_shapes, read_shape

    if isinstance(shapes := shapes or {}, str):
        return parse_shapes(shapes)
    if not isinstance(shapes, Mapping):
        raise InputError(f"input_shapes must map each input's name to its shape, got {shapes!r}")
    return {name: read_shape(name, dims) for name, dims in shapes.items()}


def _memory_limit(limit: str | int) -> object:
    from npulab.compiler.options import MemoryLimit

    text = str(limit).strip().lower()
    with suppress(InputError):
        if text == "none":
            return MemoryLimit()
        if text.endswith(("x", "×")):
            return MemoryLimit(ratio=quantity(text, {"x": 1, "×": 1}))
        return MemoryLimit(int(text) if text.isdecimal() else int(quantity(text, BYTES)))
    raise InputError(
        f"cannot read the memory limit {limit!r}; write a size such as 64MiB, a multiple such as 1.1x, or none"
    )


def _gears(name: str) -> Parser:
    def gearing(given: object) -> object:
        from npulab.compiler.frontend.shapes import read_gears
        from npulab.compiler.options import Gearing, GearKind, require_gear_count

        kind = GearKind[name]
        require_gear_count(values := read_gears(given, kind.flag, one_each=kind is GearKind.BATCH), kind.flag)
        return Gearing(kind, values)

    return gearing


def _groups(groups: Groups) -> Groups:
    try:
        return tuple(tuple(map(int, group)) for group in groups)
    except (TypeError, ValueError):
        raise InputError(f"groups are lists of ranks, as in [[0, 1], [2, 3]]; got {groups!r}") from None


def _replicas(replicas: object) -> Mapping[str, Groups]:
    if not isinstance(replicas := replicas or {}, Mapping):
        raise InputError(f"replicas must map patterns of names to groups of ranks, got {replicas!r}")
    return {pattern: _groups(groups) for pattern, groups in replicas.items()}


def _steps(steps: int) -> int:
    from npulab.runtime.execution import MAX_STEPS

    if not 1 <= steps <= MAX_STEPS:
        raise InputError(f"steps must lie between 1 and {MAX_STEPS:,}, got {steps}")
    return steps


def _ranks(ranks: int) -> int:
    from npulab.runtime.runtime import require_ranks

    require_ranks(ranks)
    return ranks


def _recompute(given: str | int) -> object:
    from npulab.compiler.training.options import Recompute

    if (text := str(given).strip()).isdecimal() and len(text) < 10:
        return int(text) or Recompute.NONE
    return choose(Recompute, "--recompute, unless it is a number of layers,", text)


def _styles(given: object) -> object:
    from npulab.compiler.parallel.plans import LayerStyle

    pairs = given.items() if isinstance(given, Mapping) else [str(each).rpartition("=")[::2] for each in _listed(given)]
    if not all(isinstance(pattern, str) and pattern.strip() for pattern, _ in pairs):
        raise InputError(f"--shard takes PATTERN=column or PATTERN=row, got {given!r}")
    styles: dict[str, LayerStyle] = {}
    for pattern, style in pairs:
        styles.setdefault(pattern.strip(), choose(LayerStyle, "a style of --shard", style))
    return styles


def _effort(effort: int) -> int:
    if effort not in range(MAX_EFFORT + 1):
        raise InputError(f"the effort must be a whole number from 0 to {MAX_EFFORT:,}, got {effort!r}")
    return int(effort)


# An entry reads as a row: help, metavar, default, parser.
# fmt: off
class CompileGroup(TypedDict, total=False):
    device: Annotated["str | PathLike[str] | Device", Option(
        "{} (the default), another of `npulab devices`, or a TOML file.", "NAME", "910B2", _device)]
    input_shapes: Annotated[Mapping[str, Sequence[int | str | tuple[int, int]]] | str, Option(
        'As in "ids:1,128;mask:1,128". A -1 or a range such as 1~8 stays open.', "SHAPES", None, _shapes,
        flag="--input-shape", gather=";".join, holds_commas=True)]
    outputs: Annotated[Sequence[str] | str, Option(
        'Tensors to give as the outputs, as in "a;b".', "NAMES", (), _names, gather=";".join)]
    precision: Annotated[str, Option(
        "{} (the default), fp16, bf16, mixed, cube, or fp32 to widen a checkpoint.", "MODE", "keep",
        _one_of("compiler.options:Precision", "precision"))]
    quantize: Annotated[str, Option(
        "{} (the default), or w8a8: int8 weights and activations, for inference.", "MODE", "none",
        _one_of("compiler.options:Quantization", "quantize"))]
    keep_dtype: Annotated[Sequence[str] | str, Option(
        'Nodes that --precision and --quantize leave alone, as in "a;norm*".', "NODES", (), _names, gather=";".join)]
    disable_passes: Annotated[Sequence[str] | str, Option(
        "A pass to skip, or fusion, or all. `inspect` lists them. Repeatable.", "NAME", (), _names,
        flag="--disable-pass", gather=";".join)]
    streams: Annotated[str, Option(
        "{} (the default), engine or single.", "POLICY", "auto", _one_of("compiler.options:StreamPolicy", "streams"))]
    memory: Annotated[str, Option(
        "{} (the default), blocks or unshared.", "POLICY", "packed",
        _one_of("compiler.options:MemoryPolicy", "memory"))]
    memory_limit: Annotated[str | int, Option(
        "For activations: as in 64MiB, 1.1x of one stream's, or none. auto keeps to 1.25x.", "SIZE", None,
        _memory_limit)]
    effort: Annotated[int, Option("How hard auto and packed search: {} by default, 0 for least.", "N", 1, _effort)]
    directives: Annotated[Mapping[str, Any] | str | PathLike[str], Option(
        "A TOML file of stream labels, pools and the like.", "FILE", None,
        _imported_parser("compiler.directives:read_directives"))]
    constants: Annotated[str, Option(
        "{}, or runtime to share weights with a runtime's variables, as `train` does by default.", None, "model",
        _one_of("compiler.options:ConstantLifetime", "constants"), flag=None)]
    fallback: Annotated[bool, Option("Refuse ops that npulab has no kernel for.", default=True)]
    allow_tensorflow: Annotated[bool, Option("Let TensorFlow run what npulab cannot translate.", default=False)]
    fp_point: Annotated[str, Option(
        "The node with which the forward pass starts.", "NODE", None, lambda name: name or None)]
    bp_point: Annotated[str, Option(
        "The node with which the backward pass ends.", "NODE", None, lambda name: name or None)]


class ShapeGroup(TypedDict, total=False):
    dynamic_batch_size: Annotated[Sequence[int] | str, Option(
        'Gears for a leading -1, as in "1,2,4".', "SIZES", None, _gears("BATCH"), holds_commas=True)]
    dynamic_image_size: Annotated[Sequence[Sequence[int]] | str, Option(
        'Gears for height and width, as in "416,416;832,832".', "SIZES", None, _gears("IMAGE"), holds_commas=True)]
    dynamic_dims: Annotated[Sequence[Sequence[int]] | str, Option(
        'Gears for every -1 in turn, as in "1,16;2,32".', "SIZES", None, _gears("DIMS"), holds_commas=True)]
    hybrid: Annotated[bool, Option("Run shapes that match no gear dynamically.", default=False)]
    static_ops: Annotated[int, Option(
        "The smallest known part to build ahead: {} nodes by default, -1 for none.", "N", 4,
        _requiring(lambda n: isinstance(n, int) and n >= -1, "--static-ops must be a whole number from -1 up"))]


class TracingGroup(TypedDict, total=False):
    example_inputs: Annotated[Any, Option("What a PyTorch module is traced with, if not its inputs.", flag=None)]


_Seed: TypeAlias = Annotated[int, Option(
    "Seeds made-up inputs and random ops; {} by default.", "N", 0,
    _requiring(lambda seed: seed >= 0, "the seed must not be negative"))]


_Seq: TypeAlias = Annotated[int | None, Option(
    "The tokens in a sequence, where no inputs are given.", "N", None, _count("--seq"))]
_Batch: TypeAlias = Annotated[int | None, Option(
    "How many sequences are made up; 1 by default.", "N", None, _count("--batch"))]


class LanguageGroup(TypedDict, total=False):
    seq: _Seq
    batch: _Batch


class GenerationGroup(TypedDict, total=False):
    prompt: Annotated[Sequence[str] | str, Option(
        "Text to continue. Repeat it for a batch.", "TEXT", (), _listed, gather=list, holds_commas=True)]
    prompt_tokens: Annotated[int | None, Option(
        "Make up prompts of this length.", "N", None, _count("--prompt-tokens"))]
    batch: _Batch
    new_tokens: Annotated[int, Option(
        "The most tokens in an answer; {} by default.", "N", 32, _count("--new-tokens"))]


class SimulationGroup(TypedDict, total=False):
    timing_only: Annotated[bool, Option("Skip the arithmetic, and touch no weights.", default=False)]
    seed: _Seed
    jitter: Annotated[int | None, Option("Stretch durations at random, to try other interleavings.", "SEED")]
    faults: Annotated[Sequence[str], Option(
        "slow-rank:RANK:FACTOR, slow-link:RANK-RANK:FACTOR or lost-notify:RANK:NAME. Repeatable.", "FAULT", (), _listed,
        flag="--fault", gather=list)]


class _StepsGroup(TypedDict, total=False):
    steps: Annotated[int, Option(
        "How many steps to run; {} by default, or one for each of --batches.", "N", Unstated(1), _steps)]


class RunGroup(_StepsGroup, SimulationGroup):
    pass


class SteeringGroup(TypedDict, total=False):
    max_trips: Annotated[int, Option(
        "Stop at a loop that goes round more often; {:,} by default.", "N", 10_000,
        _requiring(lambda trips: trips >= 1, "max_trips must be at least 1"))]
    assume: Annotated[Mapping[str, Any] | Sequence[str] | str, Option(
        "A value that steers a timing-only run, as in count=3. Repeatable.", "NAME=VALUE", (),
        _imported_parser("simulator.engine.conditions:read_assumptions"), gather=list, holds_commas=True)]


class MeshGroup(TypedDict, total=False):
    """An entry with the name of a mesh's axis, here or in a group for one command, is that axis's size."""

    ranks: Annotated[int | None, Option(
        "How many devices there are in all; by default as few as can be.", "N", None, _ranks)]
    tp: Annotated[int | None, Option(
        "Tensor parallelism: how many devices share each layer.", "N", None, _count("--tp"))]
    shard: Annotated[Mapping[str, str] | Sequence[str] | str, Option(
        "For --tp: cut the matching layers by column (output features) or row (input features). Repeatable.",
        "PATTERN=STYLE", (), _styles, gather=list, holds_commas=True)]
    mc2: Annotated[bool, Option(
        "With --tp, overlap each matmul with the collective beside it, in tiles, where that gains.", default=False)]
    pp: Annotated[int | None, Option(
        "Pipeline parallelism: how many stages each take a run of the layers.", "N", None, _count("--pp"))]
    stage_layers: Annotated[Sequence[int] | str, Option(
        "The layers of each stage, or of each chunk, as in 7,9,9,7; by default equally many.", "N,N,...", (),
        _stage_layers, holds_commas=True)]
    ep: Annotated[int | None, Option(
        "Expert parallelism: how many devices share out each layer's experts.", "N", None, _count("--ep"))]


class TrainingGroup(TypedDict, total=False):
    sp: Annotated[bool, Option("With --tp, cut norms, dropout and residuals along the sequence.", default=False)]
    cp: Annotated[int | None, Option(
        "Context parallelism: how many devices share each sequence.", "N", None, _count("--cp"))]
    cp_kind: Annotated[str, Option(
        "For --cp: {} (the default) trades tokens for heads, and ring passes the keys round.", "KIND", "ulysses",
        _one_of("compiler.parallel.context:ContextKind", "--cp-kind"))]
    seq: _Seq
    global_batch: Annotated[int | None, Option(
        "How many sequences are made up for a step of all ranks; by default one micro-batch each.", "N", None,
        _count("--global-batch"))]
    micro_batch: Annotated[int | None, Option(
        "Samples that a rank takes at once, with gradients accumulated; by default its whole share.", "N", None,
        _requiring(lambda samples: samples >= 1, "a micro-batch must hold at least 1 sample"))]
    virtual_stages: Annotated[int, Option(
        "Chunks of the model that each pipeline stage takes in turn; {} by default.", "N", 1,
        _count("--virtual-stages"))]
    schedule: Annotated[str, Option(
        "The order of a pipeline's turns: {} (the default), gpipe or zero-bubble.", "KIND", "1f1b",
        _schedule)]
    loss: Annotated[str | None, Option(
        "mse (the usual default) or cross-entropy of the first output; or output, if that is the loss.", "KIND", None,
        _one_of("compiler.training.options:Loss", "the loss"))]
    optimizer: Annotated[str, Option(
        "{} (the default), momentum or adamw.", "KIND", "sgd",
        _one_of("compiler.training.options:Optimizer", "the optimizer"))]
    lr: Annotated[float | None, Option("By default 0.01, or 0.001 for adamw.", "RATE")]
    clip_grad: Annotated[float | None, Option("Scale the gradients down to this global norm.", "NORM")]
    zero: Annotated[int, Option(
        "Replicas share out the optimiser's state (1), gradients too (2), or parameters too (3); {} by default.",
        "STAGE", 0, _requiring(lambda stage: 0 <= stage <= 3, "--zero must be 0, 1, 2 or 3"))]
    recompute: Annotated[str | int, Option(
        "{} (the default), selective for attention, full for every layer, or so many layers of each stage.", "WHAT",
        "none", _recompute)]
    bucket_mb: Annotated[float, Option("Gradients are reduced once this much is ready; {} by default.", "MIB", 25)]
    overlap: Annotated[bool, Option("Reduce gradients only after the whole backward pass.", default=True)]
    grad_dtype: Annotated[str, Option(
        "How gradients are added up and sent: {} (the default), or half for the step's 16-bit float.", "DTYPE", "fp32",
        _one_of("compiler.training.options:GradDtype", "--grad-dtype"))]
    loss_scale: Annotated[float | None, Option("Multiplies float16 gradients; chosen by default.", "SCALE")]
    freeze: Annotated[Sequence[str], Option(
        "A parameter to leave as it is; * and ? are wildcards. Repeatable.", "NAME", (), _listed, gather=list)]
    input_rate: Annotated[float | None, Option(
        "Batches a second that a host makes after its first; unlimited by default.", "RATE")]
    data_parallel: Annotated[Groups | None, Option(
        "The groups of ranks that hold the same parameters; by default those that run the same model.",
        parser=_groups, flag=None)]
    replicas: Annotated[Mapping[str, Groups] | None, Option(
        "Other groups, for the parameters whose names match its keys.", parser=_replicas, flag=None)]
    runtime: Annotated["Runtime | None", Option(
        "A `Runtime` in which the trained variables stay, for later models and calls.", flag=None)]


class AccuracyGroup(TypedDict, total=False):
    tolerance: Annotated[float, Option(
        "How far an output may be off, as a share of its largest magnitude; {} by default.", "ERROR", 0.01,
        _requiring(lambda error: 0 <= error < float("inf"), "the tolerance must be a number of at least 0"))]
    seed: _Seed
# fmt: on


TITLES: Mapping[type, str] = {
    CompileGroup: "Compile options",
    ShapeGroup: "Changing shapes",
    TracingGroup: "Tracing",
    LanguageGroup: "Language models",
    GenerationGroup: "Generation options",
    SimulationGroup: "Run options",
    RunGroup: "Run options",
    SteeringGroup: "Loops and branches",
    MeshGroup: "Many devices",
    TrainingGroup: "Training options",
    AccuracyGroup: "Accuracy options",
}


class CompileOptions(CompileGroup, ShapeGroup, LanguageGroup):
    """The keywords of `compile`."""


class Options(CompileOptions, TracingGroup):
    """The keywords of every other function that compiles."""


class RunOptions(MeshGroup, RunGroup, SteeringGroup, Options):
    """The keywords of `run`."""


class TrainOptions(MeshGroup, TrainingGroup, RunGroup, Options):
    """The keywords of `train`."""


class GenerateOptions(GenerationGroup, MeshGroup, SimulationGroup, CompileGroup):
    """The keywords of `generate`."""


class AccuracyOptions(AccuracyGroup, Options):
    """The keywords of `accuracy`."""
