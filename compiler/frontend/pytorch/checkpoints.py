"""Notes which ops `torch.utils.checkpoint` wraps, so that the compiler recomputes them and PyTorch does not.

PyTorch's own second run would be traced as a part of the backward pass, with its attention unfused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import checkpoint


class Checkpoints:
    def __init__(self) -> None:
        self.current: int | None = None
        """The number of the outermost checkpoint that is running."""
        self._numbers = count()
        self._torchs_own = checkpoint._checkpoint_without_reentrant_generator

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Models import `checkpoint` itself by name, so the two forms that it calls are replaced."""
        with (
            patch.object(checkpoint.CheckpointFunction, "apply", self._reentrant),
            patch.object(checkpoint, "_checkpoint_without_reentrant_generator", self._non_reentrant),
        ):
            yield

    @contextmanager
    def _entered(self) -> Iterator[None]:
        outer = self.current
        self.current = next(self._numbers) if outer is None else outer
        try:
            yield
        finally:
            self.current = outer

    def _reentrant(self, function: Callable[..., Any], _: bool, /, *arguments: Any) -> Any:
        """As in PyTorch, nothing inside gets a gradient unless an argument needs one."""
        needs_gradient = any(isinstance(each, torch.Tensor) and each.requires_grad for each in arguments)
        with self._entered(), torch.set_grad_enabled(torch.is_grad_enabled() and needs_gradient):
            return function(*arguments)

    def _non_reentrant(
        self, function: Any, preserves: bool, context: Any, /, *rest: Any, **named: Any
    ) -> Iterator[None]:
        """It yields once, for the call. A `context_fn` may change what either run does, so that is left to PyTorch."""
        if context is not checkpoint.noop_context_fn:
            yield from self._torchs_own(function, preserves, context, *rest, **named)
            return
        with self._entered():
            yield
