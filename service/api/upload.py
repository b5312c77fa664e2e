"""From a request to the files of a job, a chunk at a time."""

import asyncio
import re
import shutil
from pathlib import Path

import anyio
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartParser
from starlette.requests import Request
from starlette.types import Message

import eaves
from service.api.options import gather_options
from service.jobs.folder import ARRAY_OPTIONS, JobFolder, Order
from service.problems import problem_error
from service.settings import Settings

_NO_MODEL = "send the model as the file 'model' of a multipart form (curl -F model=@model.onnx), or as the whole body"


async def receive_job(request: Request, folder: JobFolder, settings: Settings) -> None:
    request = _limited(request, settings.max_upload)
    fields = request.query_params.multi_items()
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        model, form_fields, files = await _receive_form(request, folder)
        options = gather_options([*fields, *form_fields])
        if both := files & options.keys():
            raise eaves.InvalidOptionError(f"option {both.pop()} is given both as a file and as JSON")
    else:
        model, options = "model", gather_options(fields)
        async with await anyio.open_file(folder.upload / model, "wb") as file:
            async for chunk in request.stream():
                await file.write(chunk)
            if not await file.tell():
                raise eaves.InvalidModelError(f"the request's body is empty: {_NO_MODEL}")
    folder.write_order(Order(model, options, settings.max_unpacked))


def _limited(request: Request, limit: int) -> Request:
    # Starlette's own limit answers in plain text, and does not say what the limit is.
    too_large = problem_error(413, f"the request is over the limit of {limit:,} bytes in EAVES_MAX_UPLOAD")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise too_large
        return message

    return Request(request.scope, receive)


async def _receive_form(request: Request, folder: JobFolder) -> tuple[str, list[tuple[str, str]], set[str]]:
    """The name under which the model is stored, the text fields, and the names of the file fields."""
    fields: list[tuple[str, str]] = []
    files: dict[str, UploadFile] = {}
    async with request.form(max_files=8) as form:
        for name, value in form.multi_items():
            if isinstance(value, str):
                fields.append((name, value))
            elif name == "options":
                fields.append((name, await _read_text(value)))
            elif name in files or name not in ("model", *ARRAY_OPTIONS):
                raise eaves.InvalidOptionError(
                    f"unexpected file {name!r}: a form takes one each of 'model', 'sample_inputs' and 'constants'. "
                    "Put a model with external data into one zip"
                )
            elif value.filename or value.size:  # A browser sends a nameless, empty part for an input left blank.
                files[name] = value
        if "model" not in files:
            raise eaves.InvalidModelError(f"the form has no model: {_NO_MODEL}")
        # Of the client's file name only the suffix is kept, which tells ONNX's text forms apart.
        suffix = re.search(r"\.[A-Za-z]{1,12}\Z", files["model"].filename or "")
        model = f"model{suffix[0] if suffix else ''}"
        for name, file in files.items():
            await asyncio.to_thread(_store, file, folder.upload / model if name == "model" else folder.arrays(name))
    return model, fields, set(files)


async def _read_text(file: UploadFile) -> str:
    if (file.size or 0) > MultiPartParser.max_part_size:
        raise problem_error(413, f"the options are over the limit of {MultiPartParser.max_part_size:,} bytes")
    return (await file.read()).decode("utf-8-sig", errors="replace")


def _store(file: UploadFile, path: Path) -> None:
    with path.open("wb") as target:
        shutil.copyfileobj(file.file, target)
