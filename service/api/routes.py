"""The routes of jobs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request, Response
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool as in_thread
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse

import eaves
from service.api.access import Owner
from service.api.download import artifact_response
from service.api.schema import JobView, optimize_request, problems
from service.api.upload import receive_upload
from service.jobs.folder import REPORT, STABLEHLO
from service.jobs.manager import JobManager
from service.jobs.tables import UNFINISHED, JobRow, RunRow
from service.problems import FULL_DISK, Problem, ProblemError, busy, is_disk_full, problem_error

router = APIRouter(responses=problems({401: "The token is missing or wrong", 403: "The request is another site's"}))


async def _manager(request: Request) -> JobManager:
    manager: JobManager = request.app.state.manager
    return manager


TheDesk = Annotated[JobManager, Depends(_manager)]
_NO_JOB = problems({404: "This token has no such job"})
_STOPPING = Problem.plain(503, "the server is shutting down. The job is kept: poll the URL in `instance`")


@router.post(
    "/optimize",
    openapi_extra=optimize_request(),
    responses={202: {"model": JobView, "description": "Accepted: poll the URL in `Location`"}}
    | problems(
        {413: "The upload is too large", 422: "The model or an option is refused", 429: "The queue is full"},
    ),
)
async def optimize(
    request: Request,
    response: Response,
    manager: TheDesk,
    owner: Owner,
    prefer: Annotated[str, Header(description="`respond-async` answers before the job has run")] = "",
) -> JobView:
    """Optimize a model, check the result against it, and answer with the report and the files' URLs."""
    job = await _accept(request, manager, owner)
    request.state.job_id = job.id
    url = str(request.url_for("get_job", job_id=job.id))
    if "respond-async" in ",".join([prefer, *request.headers.getlist("prefer")]).lower():
        response.status_code = 202
        response.headers.update({"Location": url, "Preference-Applied": "respond-async"})
        return await in_thread(_view, request, manager, job)
    if job.run and job.status in UNFINISHED:
        try:
            await request.app.state.waiting.wait(request, job.run.id)
        except ClientDisconnect:
            await in_thread(manager.remove, owner, job.id, cancel=False)  # Nobody knows its id.
            raise
        job = await in_thread(manager.store.read, owner, job.id)
    if problem := _STOPPING if job.status in UNFINISHED else job.run and job.run.problem:
        raise ProblemError(problem.model_copy(update={"instance": url}))
    return await in_thread(_view, request, manager, job)


@router.get("/jobs/{job_id}", responses=_NO_JOB)
def get_job(request: Request, manager: TheDesk, owner: Owner, job_id: str) -> JobView:
    return _view(request, manager, manager.store.read(owner, job_id))


@router.delete("/jobs/{job_id}", responses=_NO_JOB)
def delete_job(request: Request, manager: TheDesk, owner: Owner, job_id: str) -> JobView:
    """Cancel a job that is queued or running. Delete one that has finished, with its files."""
    report = None
    with suppress(ProblemError):  # A job whose files are lost can still be deleted.
        report = _report(manager, manager.store.read(owner, job_id).run)
    job = manager.remove(owner, job_id, cancel=True)
    return _bare_view(job).model_copy(update={"report": report if job.run else None})


@router.get("/jobs/{job_id}/artifacts/{name}", response_class=FileResponse, responses=_NO_JOB)
async def get_artifact(request: Request, manager: TheDesk, owner: Owner, job_id: str, name: str) -> Response:
    run = (await in_thread(manager.store.read, owner, job_id)).run
    if run is None or name not in run.artifacts:
        raise problem_error(404, f"job {job_id} has no artifact {name!r}; it has {run.artifacts if run else []}")
    if name == STABLEHLO:
        run = await _exported(request, manager, run)

    def respond() -> Response:
        with _expecting_files(manager, run):
            return artifact_response(request, manager.backend.storage, run, name)

    return await in_thread(respond)


async def _accept(request: Request, manager: JobManager, owner: str) -> JobRow:
    manager.check_open()
    try:
        folder = manager.backend.scratch.new_folder()
        try:
            model, options = await receive_upload(request, folder, manager)
            return await in_thread(manager.submit, owner, folder, model, options)
        finally:
            await in_thread(shutil.rmtree, folder, ignore_errors=True)
    except OSError as error:
        if is_disk_full(error):
            raise problem_error(507, FULL_DISK) from None
        raise


async def _exported(request: Request, manager: JobManager, run: RunRow) -> RunRow:
    """The StableHLO is made on the first request for it: it holds the weights once more, and few ask."""
    export: RunRow | None = await in_thread(manager.export_of, run)
    if export and export.status in UNFINISHED:
        await request.app.state.waiting.wait(request, export.id)
        export = await in_thread(manager.store.run, export.id)
    if export is None:
        raise problem_error(404, "the job has been deleted")
    if export.problem:
        raise ProblemError(export.problem)
    if export.status in UNFINISHED:
        raise busy(503, "the server is shutting down")
    return export


def _bare_view(job: JobRow) -> JobView:
    return JobView(
        id=job.id,
        status=job.status,
        created=datetime.fromtimestamp(job.created, UTC),
        stage=job.run.stage if job.run else None,
        cached=job.cached,
        report=None,
        artifacts={},
        error=job.run.problem if job.run else None,
    )


def _view(request: Request, manager: JobManager, job: JobRow) -> JobView:
    names = job.run.artifacts if job.run else []
    urls = {name: str(request.url_for("get_artifact", job_id=job.id, name=name)) for name in names}
    return _bare_view(job).model_copy(update={"report": _report(manager, job.run), "artifacts": urls})


def _report(manager: JobManager, run: RunRow | None) -> eaves.Report | None:
    if run is None or REPORT not in run.artifacts:
        return None
    with _expecting_files(manager, run):
        return eaves.Report.model_validate_json(manager.backend.storage.read(run.id, str(run.attempt), REPORT))


@contextmanager
def _expecting_files(manager: JobManager, run: RunRow) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValidationError):
        manager.store.uncache(run.id)
        raise problem_error(410, "the job's files are gone or damaged: post the model again") from None
