"""The branches and loops that went another way in one run than in the other."""

from collections.abc import Sequence
from dataclasses import dataclass

from npulab.profiling.run.control import Course


@dataclass(frozen=True)
class Detour:
    old: Course
    new: Course

    @property
    def kind(self) -> str:
        return "trip count" if self.new.is_loop else "another branch"

    def body_runs(self, task: str) -> tuple[int, int] | None:
        """How often the task's body ran before and runs now, if that has changed."""
        if not task.startswith(prefix := f"{self.new.node}/"):
            return None
        slot = task.removeprefix(prefix).partition("/")[0]
        before, after = (dict(side.runs).get(slot, 0) for side in (self.old, self.new))
        return None if before == after else (before, after)

    def __str__(self) -> str:
        return f"{self.new.node!r}, {self.old} → {self.new}"


def find_detours(old: Sequence[Course], new: Sequence[Course]) -> list[Detour]:
    """The outermost first. A node that only one run came to has none."""
    before = {course.node: course for course in old}
    found = (Detour(was, course) for course in new if (was := before.get(course.node, course)) != course)
    return sorted(found, key=lambda detour: detour.new.node.count("/"))
