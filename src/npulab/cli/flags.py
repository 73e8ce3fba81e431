"""The arguments and flags that commands share. A compile flag that is not given is None, and is not passed on."""

from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

_COMPILE, _SHAPES, _RUN, _TRAIN = "Compile options", "Changing shapes", "Run options", "Training options"


def _flag(panel: str, metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


SourcePath = Annotated[str, Argument(metavar="MODEL", help="An .onnx, .pb or .pbtxt file, or hf://OWNER/REPO/PATH.")]
ModelPath = Annotated[
    str, Argument(metavar="MODEL", help="An .onnx, .pb, .pbtxt or .npum file, or hf://OWNER/REPO/PATH.")
]
Subject = Annotated[str, Argument(metavar="MODEL_OR_RUN", help="A model, or a run folder.")]
Out = Annotated[Path, Option("--out", "-o", metavar="DIR", help="The run folder to write.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]

Device = Annotated[
    str | None, _flag(_COMPILE, "NAME", "910B2 (the default), another of `npulab devices`, or a TOML file.")
]
InputShape = Annotated[
    list[str] | None, _flag(_COMPILE, "SHAPES", 'As in "ids:1,128;mask:1,128". A -1 or a range such as 1~8 stays open.')
]
BatchGears = Annotated[str | None, _flag(_SHAPES, "SIZES", 'Gears for a leading -1, as in "1,2,4".')]
ImageGears = Annotated[str | None, _flag(_SHAPES, "SIZES", 'Gears for height and width, as in "416,416;832,832".')]
DimGears = Annotated[str | None, _flag(_SHAPES, "SIZES", 'Gears for every -1 in turn, as in "1,16;2,32".')]
Hybrid = Annotated[bool, Option("--hybrid", help="Run shapes that match no gear dynamically.", rich_help_panel=_SHAPES)]
StaticOps = Annotated[
    int | None, _flag(_SHAPES, "N", "The smallest known part to build ahead: 4 nodes by default, -1 for none.")
]
Outputs = Annotated[list[str] | None, _flag(_COMPILE, "NAMES", 'Tensors to give as the outputs, as in "a;b".')]
Precision = Annotated[str | None, _flag(_COMPILE, "MODE", "keep (the default), fp16, bf16, mixed or cube.")]
KeepDtype = Annotated[
    list[str] | None, _flag(_COMPILE, "NODES", 'Nodes that --precision leaves alone, as in "a;norm*".')
]
DisablePass = Annotated[
    list[str] | None, _flag(_COMPILE, "NAME", "A pass to skip, or fusion, or all. `inspect` lists them. Repeatable.")
]
Streams = Annotated[str | None, _flag(_COMPILE, "POLICY", "auto (the default), engine or single.")]
Memory = Annotated[str | None, _flag(_COMPILE, "POLICY", "packed (the default), blocks or unshared.")]
MemoryLimit = Annotated[
    str | None,
    _flag(_COMPILE, "SIZE", "For activations: as in 64MiB, 1.1x of one stream's, or none. auto keeps to 1.25x."),
]
Effort = Annotated[int | None, _flag(_COMPILE, "N", "How hard auto and packed search: 1 by default, 0 for least.")]
Directives = Annotated[Path | None, _flag(_COMPILE, "FILE", "A TOML file of stream labels, pools and the like.")]
NoFallback = Annotated[
    bool, Option("--no-fallback", help="Refuse ops that npulab has no kernel for.", rich_help_panel=_COMPILE)
]
AllowTensorFlow = Annotated[
    bool,
    Option("--allow-tensorflow", help="Let TensorFlow run what npulab cannot translate.", rich_help_panel=_COMPILE),
]
Ops = Annotated[list[Path] | None, _flag(_COMPILE, "FILE.py", "A Python file of custom ops, which is run. Repeatable.")]
FpPoint = Annotated[str | None, _flag(_COMPILE, "NODE", "The node with which the forward pass starts.")]
BpPoint = Annotated[str | None, _flag(_COMPILE, "NODE", "The node with which the backward pass ends.")]

Inputs = Annotated[Path | None, _flag(_RUN, "FILE.npz", "Arrays by input name. Without it, valid inputs are made up.")]
Steps = Annotated[int, _flag(_RUN, "N", "How many steps to run; 1 by default.")]
TimingOnly = Annotated[
    bool, Option("--timing-only", help="Skip the arithmetic, and touch no weights.", rich_help_panel=_RUN)
]
Seed = Annotated[int, _flag(_RUN, "N", "Seeds made-up inputs and random ops; 0 by default.")]
Jitter = Annotated[int | None, _flag(_RUN, "SEED", "Stretch durations at random, to try other interleavings.")]
Faults = Annotated[
    list[str] | None,
    _flag(
        _RUN,
        "FAULT",
        "slow-rank:RANK:FACTOR, slow-link:RANK-RANK:FACTOR or lost-notify:RANK:NAME. Repeatable.",
        "--fault",
    ),
]

MaxTrips = Annotated[int | None, _flag(_RUN, "N", "Stop at a loop that goes round more often; 10,000 by default.")]
Assume = Annotated[
    list[str] | None, _flag(_RUN, "NAME=VALUE", "A value that steers a timing-only run, as in count=3. Repeatable.")
]

Ranks = Annotated[int, _flag(_TRAIN, "N", "How many devices share the batch; 1 by default.")]
Loss = Annotated[str, _flag(_TRAIN, "KIND", "mse (the default) or cross-entropy, taken on the first output.")]
Optimizer = Annotated[str, _flag(_TRAIN, "KIND", "sgd (the default), momentum or adamw.")]
LearningRate = Annotated[float | None, _flag(_TRAIN, "RATE", "By default 0.01, or 0.001 for adamw.")]
LossScale = Annotated[float | None, _flag(_TRAIN, "SCALE", "Multiplies float16 gradients; chosen by default.")]
BucketMb = Annotated[float, _flag(_TRAIN, "MIB", "Gradients are reduced once this much is ready; 25 by default.")]
Freeze = Annotated[
    list[str] | None, _flag(_TRAIN, "NAME", "A parameter to leave as it is; * and ? are wildcards. Repeatable.")
]
InputRate = Annotated[
    float | None,
    _flag(_TRAIN, "RATE", "Batches a second that a host makes after its first; unlimited by default."),
]


def compile_flags(
    device: Device = None,
    input_shape: InputShape = None,
    outputs: Outputs = None,
    precision: Precision = None,
    keep_dtype: KeepDtype = None,
    disable_pass: DisablePass = None,
    streams: Streams = None,
    memory: Memory = None,
    memory_limit: MemoryLimit = None,
    effort: Effort = None,
    directives: Directives = None,
    no_fallback: NoFallback = False,
    allow_tensorflow: AllowTensorFlow = False,
    ops: Ops = None,
    fp_point: FpPoint = None,
    bp_point: BpPoint = None,
) -> dict[str, Any]:
    for file in ops or ():  # defining an op registers it, so there is no option to pass on
        from npulab.api.custom import load_ops

        load_ops(file)
    options = {
        "device": device,
        "input_shapes": _joined(input_shape),
        "outputs": _joined(outputs),
        "precision": precision,
        "keep_dtype": _joined(keep_dtype),
        "disable_passes": _joined(disable_pass),
        "streams": streams,
        "memory": memory,
        "memory_limit": memory_limit,
        "effort": effort,
        "directives": directives,
        "fallback": False if no_fallback else None,
        "allow_tensorflow": allow_tensorflow or None,
        "fp_point": fp_point,
        "bp_point": bp_point,
    }
    return {name: value for name, value in options.items() if value is not None}


def shape_flags(
    dynamic_batch_size: BatchGears = None,
    dynamic_image_size: ImageGears = None,
    dynamic_dims: DimGears = None,
    hybrid: Hybrid = False,
    static_ops: StaticOps = None,
) -> dict[str, Any]:
    options = {
        "dynamic_batch_size": dynamic_batch_size,
        "dynamic_image_size": dynamic_image_size,
        "dynamic_dims": dynamic_dims,
        "hybrid": hybrid or None,
        "static_ops": static_ops,
    }
    return {name: value for name, value in options.items() if value is not None}


def _joined(lists: list[str] | None) -> str | None:
    """A flag that takes a list may also be repeated."""
    return ";".join(lists) if lists else None


def run_flags(
    steps: Steps = 1, timing_only: TimingOnly = False, seed: Seed = 0, jitter: Jitter = None, faults: Faults = None
) -> dict[str, Any]:
    return {"steps": steps, "timing_only": timing_only, "seed": seed, "jitter": jitter, "faults": faults or ()}


def steering_flags(max_trips: MaxTrips = None, assume: Assume = None) -> dict[str, Any]:
    return {"assume": assume or ()} | ({} if max_trips is None else {"max_trips": max_trips})


def training_flags(
    ranks: Ranks = 1,
    loss: Loss = "mse",
    optimizer: Optimizer = "sgd",
    lr: LearningRate = None,
    loss_scale: LossScale = None,
    bucket_mb: BucketMb = 25,
    freeze: Freeze = None,
    input_rate: InputRate = None,
) -> dict[str, Any]:
    options = {"ranks": ranks, "loss": loss, "optimizer": optimizer, "lr": lr, "bucket_mb": bucket_mb}
    return options | {"freeze": freeze or (), "input_rate": input_rate, "loss_scale": loss_scale}


def taking(*groups: Callable[..., dict[str, Any]]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command each group's parameters as flags. It receives what the groups return, as its `**options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def with_options(**arguments: Any) -> None:
            for group in groups:
                arguments |= group(**{name: arguments.pop(name) for name in signature(group).parameters})
            command(**arguments)

        *own, _ = signature(command).parameters.values()
        shared = [parameter for group in groups for parameter in signature(group).parameters.values()]
        with_options.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
        return with_options

    return decorate
