"""`python ask_hta.py FOLDER` prints Holistic Trace Analysis's reports as JSON. It runs in the readers' environment."""

import json
import os
import sys

os.environ["HTA_DISABLE_NS_ROUNDING"] = "1"

from hta.trace_analysis import TraceAnalysis

analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
ranks = sorted(analysis.t.traces)
reports = {
    "overlap": analysis.get_comm_comp_overlap(visualize=False),
    "temporal": analysis.get_temporal_breakdown(visualize=False),
    "idle": analysis.get_idle_time_breakdown(ranks, visualize=False)[0],
    "kernels": analysis.get_gpu_kernel_breakdown(visualize=False)[1],
    "bandwidth": analysis.get_memory_bw_time_series(ranks)[ranks[0]],
}
tables = {name: json.loads(frame.to_json(orient="records")) for name, frame in reports.items()}
print(json.dumps(tables | {"steps": [int(step) for step in analysis.t.get_iterations(ranks[0])]}))
