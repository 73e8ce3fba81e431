"""The sections that describe a language model's run."""

from npulab.profiling.render.text.sections import Section
from npulab.profiling.run.language import Generation, MemoryByUse, Throughput
from npulab.simulator.errors import printable
from npulab.simulator.hardware.device import Device
from npulab.simulator.units import counted, format_bytes, format_time

SHOWN_ANSWERS = 8


def generation_sections(generation: Generation) -> list[Section]:
    lengths, first, later = generation["prompt_tokens"], generation["ttft_ns"], generation["tpot_ns"]
    steps, simulated = generation["new_tokens"] - 1, len(generation["simulated_tokens"]) - 1
    prompts = f"{counted(sum(lengths), 'token')} in {counted(len(lengths), 'prompt')}"
    decoding = []
    if later:
        decoding = [
            f"{format_time(later)} each, {1e9 * len(lengths) / later:,.1f} tokens/s, over {counted(steps, 'step')}"
        ]
        decoding += [f"{simulated} of those were simulated, and the rest lie between them"] * (simulated < steps)
    return [
        ("text", _answers(generation["text"] or [])),
        ("first token", [f"{format_time(first)} for {prompts}, {1e9 * sum(lengths) / first:,.0f} tokens/s"]),
        ("later ones", decoding),
    ]


def _answers(texts: list[str]) -> list[str]:
    marked = [f"[{number}] {text}" for number, text in enumerate(texts)] if len(texts) > 1 else texts
    more = [f"and {len(texts) - SHOWN_ANSWERS} more in summary.json"] * (len(texts) > SHOWN_ANSWERS)
    return [*(line for text in marked[:SHOWN_ANSWERS] for line in printable(text).split("\n")), *more]


def throughput_line(throughput: Throughput, *, is_generation: bool) -> str:
    tokens = "new tokens/s" if is_generation else "tokens/s"
    return f"{throughput['tokens_per_s_per_device']:,.1f} {tokens} on each device, MFU {throughput['mfu']:.1%}"


def memory_by_use_lines(memory: MemoryByUse, device: Device | None) -> list[str]:
    total, lasting = memory["total"], memory["weights"] + memory["optimizer"] + memory["cache"]
    is_shared = lasting + memory["activations"] + memory["gradients"] > total
    parts = {
        "weights": memory["weights"],
        "gradients": 0 if is_shared else memory["gradients"],
        "optimiser": memory["optimizer"],
        "cache": memory["cache"],
        "activations": memory["activations"],
    }
    listed = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
    listed += f", where the gradients ({format_bytes(memory['gradients'])} in all) come and go" * is_shared
    capacity = f" of {format_bytes(device.memory.hbm_bytes)} ({total / device.memory.hbm_bytes:.1%})" if device else ""
    return [listed, f"HBM in all {format_bytes(total)}{capacity}"]
