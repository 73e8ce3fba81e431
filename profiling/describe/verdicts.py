"""What the checker found."""

from npulab.profiling.checker import Verdict
from npulab.simulator.errors import some
from npulab.simulator.units import counted

MAX_FINDINGS = 10


def describe_verdict(verdict: Verdict) -> str:
    size = f"{counted(verdict.tasks, 'task')} and {counted(verdict.accesses, 'access', 'accesses')}"
    lines = [
        f"passed: {size} are right under every timing"
        if verdict.passed
        else f"FAILED: {counted(len(verdict.violations), 'violation')} in {size}"
    ]
    for heading, findings in (("", verdict.violations), ("advice: ", verdict.advice)):
        if findings:
            lines.append(some((f"{heading}{finding}" for finding in findings), "\n", MAX_FINDINGS))
    if verdict.left_to_runs:
        lines.append(
            f"left to each run, which makes and checks their tasks: {counted(verdict.left_to_runs, 'dynamic node')}"
        )
    if verdict.unchecked:
        lines.append(f"not checked, for want of its table: {'; '.join(verdict.unchecked)}")
    return "\n".join(lines)
