"""The process that simulates points. It reads a job and then each point's options, and answers each in turn."""

import gc
import os
import pickle
import sys
import traceback
from collections.abc import Mapping
from queue import SimpleQueue
from threading import Thread
from typing import Any, BinaryIO

import onnx
import pyarrow.compute as pc

from npulab.api.custom import load_ops
from npulab.api.running import run
from npulab.api.runs import Run
from npulab.api.training import train
from npulab.compiler.frontend.onnx import OnnxSource
from npulab.profiling.run.summary import Summary, device_memory
from npulab.runtime.limits import HostMemoryError
from npulab.simulator.errors import InputError, NpulabError, ScheduleError, printable, some
from npulab.simulator.trace import last_step
from npulab.sweeps.job import SweepJob
from npulab.sweeps.results.table import MEMORY_PARTS, Outcome, Status


def serve(answers: BinaryIO) -> None:
    requests: SimpleQueue[Any] = SimpleQueue()
    Thread(target=_listen, args=(requests,), daemon=True).start()

    def answer(message: object) -> None:
        pickle.dump(message, answers)
        answers.flush()

    job: SweepJob = requests.get()
    try:
        for file in job.ops:
            load_ops(file)
    except InputError as error:
        return answer(str(error))
    model = onnx.load_model_from_string(job.model)
    gc.freeze()  # so that the collection after each point looks only at what the point left
    answer(None)
    while True:
        answer(_simulate(job, model, requests.get()))
        gc.collect()


def _listen(requests: SimpleQueue[Any]) -> None:
    """Queue requests until the pipe closes, and then exit: no worker may outlive its sweep, even in a long point."""
    with os.fdopen(os.dup(sys.stdin.fileno()), "rb") as pipe:
        try:
            while True:
                requests.put(pickle.load(pipe))
        except (EOFError, pickle.UnpicklingError):
            pass
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)


def _simulate(job: SweepJob, model: onnx.ModelProto, options: Mapping[str, Any]) -> Outcome:
    source = OnnxSource(model, job.path, job.name)  # a new one, so that nothing is remembered from earlier points
    try:
        return _outcome((train if job.training else run)(source, job.inputs, **options))
    except NpulabError as error:
        status = Status.VIOLATION if isinstance(error, ScheduleError) else Status.FAILED
        return Outcome(status, str(error), is_lasting=not _is_caused_by_host(error))
    except MemoryError:
        return Outcome(Status.CRASHED, "its worker ran out of memory; try --timing-only, or fewer workers")
    except Exception as error:
        return Outcome(Status.CRASHED, printable(f"{type(error).__name__}: {error}"))


def _is_caused_by_host(error: BaseException | None) -> bool:
    """Whether an error was caused by this computer's lack of memory, a file or a package."""
    while error and not isinstance(error, HostMemoryError | MemoryError | OSError | ImportError):
        error = error.__context__
    return error is not None


def _outcome(result: Run) -> Outcome:
    summary, steps = result.summary, result.steps
    if violations := summary["violations"]:
        return Outcome(Status.VIOLATION, some((f"{each['rule']}: {each['message']}" for each in violations), "; ", 3))
    memory: Mapping[str, Any] = summary["memory"]
    figures = {
        "step_ns": summary["step_ns"][-1],
        "step_bound_ns": summary["step_bound_ns"],
        "exposed_ns": pc.max(last_step(steps)["exposed_ns"]).as_py(),
        "memory_bytes": device_memory(summary["memory"]),
        **{f"{part}_bytes": memory[part] for part in MEMORY_PARTS},
        "task_count": summary["counts"]["tasks"],
        "stream_count": summary["counts"]["streams"],
        "expected_error": summary["timing"]["expected_error"],
        "spoilt_tensors": None if summary["timing_only"] else _spoilt(summary),
        "last_loss": (summary.get("loss") or [None])[-1],
    }
    return Outcome(Status.OK, None, figures)


def _spoilt(summary: Summary) -> int:
    """How many tensors overflowed, or ended with NaN or infinite values."""
    names = {*summary.get("not_finite", {}), *(each["tensor"] for each in summary.get("overflows", []))}
    return len(names) or int(None in summary.get("loss", []))
