"""Turns a model's graph into the graph of one training step.

`step` joins the stages: `losses` and their `counts`, `autodiff`, `micro_batches`, `buckets` and `updates`.
"""
