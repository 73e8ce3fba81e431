"""An ATC command line, as a translation to our options."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from npulab.api.compiling import compile_observed
from npulab.api.options import read_options
from npulab.api.sources import open_model
from npulab.api.stages import Stages
from npulab.atc.flags import FRAMEWORKS, Flags, in_atc_spelling, read_flags
from npulab.atc.io_flags import apply_io_flags
from npulab.atc.translation import compile_options
from npulab.compiler.files.delivery import FileKind
from npulab.compiler.frontend.language import is_language_model
from npulab.compiler.frontend.onnx import OnnxSource
from npulab.compiler.frontend.tensorflow import TensorFlowSource
from npulab.compiler.model import DynamicModel, Model
from npulab.compiler.model.npum import COMPILED_MODEL, part_sizes
from npulab.profiling.render.text.models import describe_model, describe_stages
from npulab.profiling.run.summary import device_memory
from npulab.simulator.errors import InputError, printable

_OUR_RESULTS = re.compile(rb'\{\s+"[^"]*": \{(\}|\s+"[^"]*": \{\s+"match_times": \d)')
_FUSION_RESULT = FileKind("fusion result", lambda path: bool(_OUR_RESULTS.match(path.read_bytes())))


def run_atc(arguments: Sequence[str]) -> str:
    """Carry out an ATC command line, and return the text to print."""
    flags = read_flags(arguments)
    try:
        return _describe(flags) if flags.mode == "6" else _compile(flags, shlex.join(["atc", *arguments]))
    except InputError as error:
        raise InputError(in_atc_spelling(str(error))) from None


def _compile(flags: Flags, command: str) -> str:
    if flags.output.endswith("/"):
        raise InputError(f"--output is a path with no suffix, as in {flags.output}net, and not a folder")
    COMPILED_MODEL.require_writable(out := Path(f"{flags.output}.npum"))
    fusion_result = out.with_name("fusion_result.json")
    if switches_passes := flags.fusion_switch_file or flags.optimization_switch:
        _FUSION_RESULT.require_writable(fusion_result)
    if is_language_model(flags.model):
        raise InputError(f"{flags.model} is a language model, which ATC does not take; use npulab compile with --seq")
    if not isinstance(given := open_model(flags.model), OnnxSource | TensorFlowSource):
        raise InputError(f"{flags.model} is already compiled; --mode=6 --om={flags.model} describes it")
    if isinstance(given, TensorFlowSource) != (flags.framework == "3"):
        raise InputError(
            f"--framework={flags.framework} means {FRAMEWORKS[flags.framework]}, which {flags.model} is not"
        )
    stages, options = Stages(), compile_options(flags)
    source, io_options = apply_io_flags(flags, given)
    made_by = {"command": printable(command), "version": version("npulab"), "framework": FRAMEWORKS[flags.framework]}
    model = replace(compile_observed(source, stages, read_options(options | io_options)), made_by=made_by)
    model.save(out)
    if switches_passes:
        _write_fusion_result(model, fusion_result)
    text = describe_model(model, out)
    return f"{text}\n{describe_stages(stages.seconds)}" if flags.log in ("debug", "info") else text


def _write_fusion_result(model: Model, path: Path) -> None:
    """Write how often each pass matched and took effect. The two are equal, since a pass changes every match."""
    results = {
        title or model.name: {name: {"match_times": n, "effect_times": n} for name, n in variant.rewrites.items()}
        for title, variant in model.variants.items()
    }
    with _FUSION_RESULT.writing(path) as draft:
        draft.write_text(json.dumps(results, indent=2) + "\n", encoding="utf-8")


def _describe(flags: Flags) -> str:
    path = Path(flags.om)
    if path.suffix == ".om" and path.with_suffix(".npum").exists():
        path = path.with_suffix(".npum")
    model = Model.load(path, verify_weights=False)
    weights = model.memory["weights"] or (model.plan.weight_bytes if isinstance(model, DynamicModel) else 0)
    facts = {
        "atc_cmdline": model.made_by.get("command", "none; npulab compile made it"),
        "version": f"npulab {model.made_by.get('version', 'unknown')}",
        "soc_version": f"Ascend{model.device.name}",
        "framework_type": model.made_by.get("framework", "unknown"),
        "memory_size": device_memory(model.memory) - model.memory["weights"],
        "weight_size": weights,
        "stream_num": model.counts["streams"],
        "event_num": model.counts["events"],
        **{f"{part}_bytes": size for part, size in part_sizes(path).items()},
    }
    return "\n".join(f"{key}: {value}" for key, value in facts.items())
