"""Turns a model's graph into the graph of one training step.

`step` joins the stages: `losses` and their `counts`, `autodiff`, `segments` to `recompute`, the `pipeline`'s cut,
`gathers`, `micro_batches`, `buckets`, and `updates`, perhaps in the shards of `zero`.
"""
