"""Takes jobs from queued to finished, a few at a time."""

import asyncio
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from service.jobs.folder import BUNDLE, STABLEHLO, JobFolder
from service.jobs.process import Task, run_worker
from service.jobs.store import Job, Store
from service.problems import Problem, ProblemError, problem_error
from service.settings import Settings

_SWEEP_SECONDS = 600
_STOPPED = Problem.plain(503, "the server stopped before the job finished: post the model again")

_log = logging.getLogger(__name__)


class Runner:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings.data_dir)
        self._slots = asyncio.Semaphore(settings.workers)
        self._active: dict[str, asyncio.Task[None]] = {}
        """By job: its optimization, or the making of an artifact."""

    def submit(self, folder: JobFolder) -> None:
        job = Job(id=folder.id)
        self.store.write(job)
        self._track(job.id, asyncio.create_task(self._optimize(job, folder)))

    def read(self, job_id: str) -> Job:
        job = self.store.read(job_id)
        return job if job.finished or job_id in self._active else job.failed(_STOPPED)

    def stage(self, job: Job) -> str | None:
        with suppress(FileNotFoundError):
            return self.store.folder(job.id).stage.read_text(encoding="utf-8") or None
        return None

    async def wait(self, job_id: str) -> None:
        if task := self._active.get(job_id):
            await asyncio.wait([task])

    async def cancel(self, job_id: str) -> Job:
        job = self.read(job_id)
        if not job.finished:
            self.store.write(job := job.model_copy(update={"status": "cancelled"}))
            await self._interrupt(job_id)
        return job

    async def delete(self, job_id: str) -> None:
        await self._interrupt(job_id)
        await asyncio.to_thread(self.store.delete, job_id)

    async def artifact(self, job_id: str, name: str) -> Path:
        """The file, made now if it is the StableHLO: that holds the weights once more, and few ask for it."""
        job, folder = self.read(job_id), self.store.folder(job_id)
        if name not in job.artifacts:
            raise problem_error(404, f"job {job_id} has no artifact {name!r}; it has {job.artifacts}")
        path = folder.artifacts / name
        if name == STABLEHLO and not path.exists():
            if job_id not in self._active:
                self._track(job_id, asyncio.create_task(self._work("stablehlo", folder)))
            task = self._active[job_id]
            await asyncio.wait([task])
            if task.cancelled():
                raise problem_error(409, f"job {job_id} was deleted, or the server is stopping")
            task.result()
        return path

    async def sweep_forever(self) -> None:
        while True:
            await asyncio.to_thread(self.store.sweep, self.settings.keep_hours * 3600, self._active)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def stop(self) -> None:
        await asyncio.gather(*map(self._interrupt, list(self._active)))

    def _track(self, job_id: str, task: asyncio.Task[None]) -> None:
        self._active[job_id] = task
        task.add_done_callback(lambda _: self._active.pop(job_id))

    async def _interrupt(self, job_id: str) -> None:
        if task := self._active.get(job_id):
            task.cancel()
            await asyncio.wait([task])
            await asyncio.to_thread(shutil.rmtree, self.store.folder(job_id).work, ignore_errors=True)

    async def _optimize(self, job: Job, folder: JobFolder) -> None:
        try:
            await self._work("optimize", folder, job)
            names = sorted(path.name for path in folder.artifacts.iterdir())
            names += [STABLEHLO] if BUNDLE in names else []
            job = job.model_copy(update={"status": "succeeded", "artifacts": names})
        except ProblemError as error:
            job = job.failed(error.problem)
        except OSError as error:
            _log.exception("job %s failed", job.id)
            job = job.failed(Problem.from_error(error))
        self.store.write(job)

    async def _work(self, task: Task, folder: JobFolder, queued: Job | None = None) -> None:
        async with self._slots:
            try:
                if queued:
                    self.store.write(queued.model_copy(update={"status": "running"}))
                folder.work.mkdir(exist_ok=True)
                await run_worker(task, folder, self.settings.job_seconds)
            finally:
                await asyncio.to_thread(shutil.rmtree, folder.work, ignore_errors=True)
