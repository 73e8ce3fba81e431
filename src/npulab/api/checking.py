"""`npulab.check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from npulab.api.compiling import compile_source
from npulab.api.options import read_options
from npulab.api.runs import Run
from npulab.api.sources import ModelLike, as_list, is_run_folder, open_each
from npulab.api.stopwatch import Stopwatch, progress
from npulab.options import Options
from npulab.profiling.checker import Declared, Verdict, check_trace
from npulab.profiling.model_check import check_model, check_models
from npulab.profiling.run.folder import read_trace
from npulab.simulator.errors import InputError


def check(subject: Run | ModelLike | Sequence[ModelLike], **options: Unpack[Options]) -> Verdict:
    """Check a run, a run folder, a model without running it, or a list with a model for each rank."""
    request, is_folder = read_options(options), is_run_folder(subject, options)
    if options and (is_folder or isinstance(subject, Run)):
        raise InputError(f"{subject} is a run, to which compile options do not apply")
    if isinstance(subject, Run):
        return check_trace(subject.trace, Declared.of(subject.summary), with_advice=True)
    if is_folder:
        progress.info("checking the run")
        return check_trace(*read_trace(Path(str(subject))), with_advice=True)
    if isinstance(subject, str) and "://" not in subject and not Path(subject).exists():
        raise InputError(f"{subject} does not exist; name a model file, or a run folder")
    sources = open_each(as_list(subject), request)
    models = [compile_source(source, request, Stopwatch()) for source in sources]
    progress.info("checking the schedule")
    return check_model(models[0], with_advice=True) if len(models) == 1 else check_models(models, with_advice=True)
