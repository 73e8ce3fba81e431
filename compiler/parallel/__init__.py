"""Splits one model's graph over a `mesh` of devices.

Along an axis, `plans` place the parameters, and `spmd` places the rest: it reads `tensors`, heeds `hints`, and leaves
the exchanges to `resharding`. Along `cp`, `context` has the rules, and `ulysses` or `ring` exchanges for attention.
A pipeline finds `chunks` and cuts them into `stages`, whose `schedules` give their `cues` and `legs`.
"""
