"""The FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import eaves
from service.api.routes import router
from service.api.schema import PROBLEM_TYPE
from service.jobs.runner import Runner
from service.problems import Problem, ProblemError
from service.settings import Settings


def create_app(settings: Settings | None = None) -> FastAPI:
    # The offline flavour serves /docs from this process, where FastAPI's own page loads scripts from a CDN.
    app = FastAPIOffline(
        title="Eaves",
        summary=eaves.__doc__,
        version=eaves.__version__,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
        lifespan=_lifespan,
    )
    app.state.runner = Runner(settings or Settings())
    app.include_router(router)
    app.get("/", include_in_schema=False)(lambda: RedirectResponse("docs"))
    for kind in (ProblemError, eaves.EavesError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_with_problem)
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    sweeper = asyncio.create_task(app.state.runner.sweep_forever())
    yield
    sweeper.cancel()
    await app.state.runner.stop()


async def _answer_with_problem(request: Request, error: Exception) -> JSONResponse:
    headers = None
    match error:
        case ProblemError():
            problem = error.problem
        case HTTPException():
            problem, headers = Problem.plain(error.status_code, error.detail), error.headers
        case ClientDisconnect():
            problem = Problem.plain(400, "the client hung up")
        case _:
            problem = Problem.from_error(error)
    return JSONResponse(problem.model_dump(exclude_none=True), problem.status, headers, PROBLEM_TYPE)
