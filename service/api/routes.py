"""The routes."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.responses import FileResponse
from starlette.requests import ClientDisconnect

import eaves
from service.api.schema import Health, JobView, optimize_request, problems
from service.api.upload import receive_job
from service.jobs.folder import REPORT
from service.jobs.runner import Runner
from service.jobs.store import Job
from service.problems import ProblemError

router = APIRouter()


async def _runner(request: Request) -> Runner:
    runner: Runner = request.app.state.runner
    return runner


Jobs = Annotated[Runner, Depends(_runner)]
_NO_JOB = problems({404: "There is no such job"})


@router.post(
    "/optimize",
    openapi_extra=optimize_request(),
    responses={202: {"model": JobView, "description": "Accepted: poll the URL in `Location`"}}
    | problems({413: "The upload is too large", 422: "The model or an option is refused"}),
)
async def optimize(
    request: Request,
    response: Response,
    jobs: Jobs,
    prefer: Annotated[str, Header(description="`respond-async` answers before the job has run")] = "",
) -> JobView:
    """Optimize a model, check the result against it, and answer with the report and the files' URLs."""
    folder = jobs.store.new_folder()
    url = str(request.url_for("get_job", job_id=folder.id))
    try:
        await receive_job(request, folder, jobs.settings)
        jobs.submit(folder)
        if "respond-async" in prefer.lower():
            response.status_code = 202
            response.headers.update({"Location": url, "Preference-Applied": "respond-async"})
        else:
            await _wait_while_connected(request, jobs, folder.id)
    except Exception:
        await jobs.delete(folder.id)  # Nobody knows its id.
        raise
    job = jobs.read(folder.id)
    if job.error:
        raise ProblemError(job.error.model_copy(update={"instance": url}))
    return _view(request, jobs, job)


@router.get("/jobs/{job_id}", responses=_NO_JOB)
async def get_job(request: Request, jobs: Jobs, job_id: str) -> JobView:
    return _view(request, jobs, jobs.read(job_id))


@router.delete("/jobs/{job_id}", responses=_NO_JOB)
async def delete_job(request: Request, jobs: Jobs, job_id: str) -> JobView:
    """Cancel a job that is queued or running. Delete one that has finished, with its files."""
    job = jobs.read(job_id)
    if not job.finished:
        return _view(request, jobs, await jobs.cancel(job_id))
    view = _view(request, jobs, job)
    await jobs.delete(job_id)
    return view.model_copy(update={"artifacts": {}})


@router.get("/jobs/{job_id}/artifacts/{name}", response_class=FileResponse, responses=_NO_JOB)
async def get_artifact(jobs: Jobs, job_id: str, name: str) -> FileResponse:
    media_type = "application/json" if name == REPORT else "application/octet-stream"
    return FileResponse(await jobs.artifact(job_id, name), filename=name, media_type=media_type)


@router.get("/healthz")
async def healthz() -> Health:
    return Health()


@router.get("/targets")
def targets() -> list[eaves.TargetInfo]:
    return eaves.targets()


@router.get("/rules")
def rules() -> list[eaves.RuleInfo]:
    return eaves.rules()


async def _wait_while_connected(request: Request, jobs: Runner, job_id: str) -> None:
    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    finished, gone = asyncio.create_task(jobs.wait(job_id)), asyncio.create_task(hang_up())
    try:
        done, _ = await asyncio.wait([finished, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        finished.cancel()
        gone.cancel()
    if finished not in done:
        raise ClientDisconnect


def _view(request: Request, jobs: Runner, job: Job) -> JobView:
    report = jobs.store.folder(job.id).artifacts / REPORT
    return JobView(
        id=job.id,
        status=job.status,
        created=job.created,
        stage=jobs.stage(job) if job.status == "running" else None,
        report=eaves.Report.model_validate_json(report.read_bytes()) if REPORT in job.artifacts else None,
        artifacts={name: str(request.url_for("get_artifact", job_id=job.id, name=name)) for name in job.artifacts},
        error=job.error,
    )
