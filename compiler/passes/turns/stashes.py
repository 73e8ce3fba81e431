"""How many micro-batches' values of a tensor are live at once."""

from collections import Counter
from collections.abc import Collection, Sequence

from npulab.compiler.ops.turns import Cue, Piece


def slots_needed(cues: Sequence[Cue], writer: Piece, readers: Collection[Piece]) -> int:
    """A value is live from the start of its `writer` until that and all its `readers` have ended.

    A reader that is not called for the last micro-batch comes after all cues, and so keeps that value to the end.
    """
    users, ended = {writer, *readers}, Counter[int]()
    live = most = 0
    for piece, micro_batch, waits in cues:
        if piece == writer and not waits:
            live += 1
            most = max(most, live)
        elif piece in users and waits:
            ended[micro_batch] += 1
            live -= ended[micro_batch] == len(users)
    return most
