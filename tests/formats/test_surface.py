"""Programs depend on every word of `surface.txt`. Add to it as npulab grows; never take from it, or reorder a call."""

import inspect
import re
from pathlib import Path

import typer

import npulab
from npulab.cli.commands import app
from npulab.options import Options
from npulab.testing.expectations import Expectations

ROOT = Path(__file__).parents[2]
METHODS = {
    npulab.Model: "save",
    npulab.Run: "load save report export",
    npulab.Runtime: "__init__ load unload move variables buffer",
    Expectations: "no_violations step_at_most memory_at_most hidden_at_least bubble_at_most overlaps before "
    "matches_snapshot",
}
MODULES = npulab, npulab.ops, npulab.backend


def call(name, function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def surface():
    for module in MODULES:
        for name in module.__all__:
            offered, title = getattr(module, name), f"{module.__name__}.{name}"
            yield call(title, offered) if inspect.isfunction(offered) else title
    for owner, names in METHODS.items():
        yield from (call(f"{owner.__name__}.{name}", getattr(owner, name)) for name in names.split())
    yield " ".join(["options:", *sorted(Options.__annotations__)])
    for name, command in typer.main.get_command(app).commands.items():
        flags = sorted(flag for each in command.params for flag in each.opts if flag.startswith("-"))
        yield " ".join([f"npulab {name}:", *flags])


def test_the_surface_is_the_promised_one():
    assert list(surface()) == (Path(__file__).parent / "surface.txt").read_text(encoding="utf-8").splitlines()


def names_in(text):
    """The whole names that stand in backticks, outside the examples."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return {name for span in re.findall(r"`([^`]+)`", prose) for name in re.findall(r"[\w-]+", span)}


def names_on(page):
    (file,) = ROOT.glob(f"docs/**/{page}")
    return names_in(file.read_text(encoding="utf-8"))


def test_only_a_whole_name_in_backticks_counts_as_listed():
    text = "To run, give `loss_scale` or `--max-step` to `npulab.train(model)`.\n```python\ncheck(x)\n```"
    assert names_in(text) == {"loss_scale", "--max-step", "npulab", "train", "model"}


def test_the_manual_lists_every_public_name_and_option():
    functions = filter(inspect.isfunction, (getattr(npulab, name) for name in npulab.__all__))
    keywords = {name for function in functions for name in inspect.signature(function).parameters} - {"options"}
    assert set(npulab.__all__) - names_on("python.md") == set()
    assert {*keywords, *Options.__annotations__} - names_on("python.md") - names_on("options.md") == set()
