"""The routes that tell about the server."""

from typing import get_args

from fastapi import APIRouter, Depends, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse

import eaves
from service.api.access import authorize
from service.api.routes import TheDesk
from service.api.schema import Health, problems
from service.jobs.tables import UNFINISHED
from service.settings import Platform

router = APIRouter(responses=problems({}))
_GUARDED = [Depends(authorize)]


@router.get("/healthz")
async def healthz() -> Health:
    """Liveness: the process answers."""
    return Health()


@router.get("/readyz", responses=problems({503: "Starting, draining, or cut off from its records, files or broker"}))
def readyz(manager: TheDesk) -> Health:
    """Readiness: it can take a job."""
    manager.check_ready()
    return Health()


@router.get("/metrics", response_class=PlainTextResponse, dependencies=_GUARDED)
def metrics(manager: TheDesk) -> Response:
    """For Prometheus."""
    counts, measured = manager.store.counts(), manager.backend.metrics
    for status in UNFINISHED:
        for platform in get_args(Platform):
            measured.unfinished.labels(status, platform).set(counts.get((status, platform), 0))
    return Response(generate_latest(measured.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/targets", dependencies=_GUARDED)
def targets() -> list[eaves.TargetInfo]:
    return eaves.targets()


@router.get("/rules", dependencies=_GUARDED)
def rules() -> list[eaves.RuleInfo]:
    return eaves.rules()
