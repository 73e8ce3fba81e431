"""A run as a notebook shows it."""

import base64
import html
import io

from npulab.profiling.render.picture import draw_timeline
from npulab.profiling.render.text.runs import describe_run
from npulab.profiling.run.record import RunRecord


def run_as_html(run: RunRecord) -> str:
    """A run's summary and timeline as HTML. It needs no script, so it also shows in a notebook that is not trusted."""
    picture = io.BytesIO()
    draw_timeline(run, picture)
    source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return f'<pre>{html.escape(describe_run(run))}</pre><img src="{source}" alt="timeline" style="max-width: 100%">'
