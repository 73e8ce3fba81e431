"""What the host does: it loads models, binds their inputs, launches them and reads their results.

A `runtime` loads a model, `feeds` chooses each rank's gear and inputs, and `execution` runs it on the simulator, with
arithmetic from `kernels`. A dynamic model takes the way through `dynamic`.
"""
