"""The machine: devices, costs, tasks, streams, pools, links and the trace. It knows no graphs and no operators."""
