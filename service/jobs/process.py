"""One task in one worker process, which can be killed and whose crash harms nothing else."""

import asyncio
import os
import signal
import sys
from contextlib import suppress
from typing import Literal

from service.jobs.folder import JobFolder
from service.problems import Problem, ProblemError, problem_error

Task = Literal["optimize", "stablehlo"]

# A worker imports what the server does. -P keeps out the working folder, which may hold a service.py of its own.
WORKER = (sys.executable, "-P", "-m", "service.jobs.worker")


async def run_worker(task: Task, folder: JobFolder, seconds: float) -> None:
    """Raises `ProblemError` if the task fails. Cancelling the call kills the worker."""
    # Scratch files go with the job's own, which are removed even if the worker is killed.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(folder.work)}
    # The worker exits when its input closes, so it never outlives the server. A session of its own keeps Ctrl-C away.
    process = await asyncio.create_subprocess_exec(
        *WORKER, task, folder.path, stdin=asyncio.subprocess.PIPE, start_new_session=True, env=environment
    )
    try:
        code = await asyncio.wait_for(process.wait(), seconds)
    except TimeoutError:
        raise problem_error(500, f"the job was stopped after {seconds:g} s, the limit in EAVES_JOB_SECONDS") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if code == 0:
        return
    if folder.problem.exists():
        raise ProblemError(Problem.model_validate_json(folder.problem.read_bytes()))
    if code < 0:
        raise problem_error(500, f"the worker died ({signal.strsignal(-code)}): it crashed, or ran out of memory")
    raise problem_error(500, f"the worker exited with code {code}: the server's log has its last words")
