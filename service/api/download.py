"""An artifact as a response."""

import re
from pathlib import PurePosixPath

from starlette.requests import Request
from starlette.responses import FileResponse, Response, StreamingResponse

from service.jobs.storage import Storage
from service.jobs.tables import RunRow
from service.problems import Problem, ProblemError

_MEDIA_TYPES = {".json": "application/json", ".html": "text/html; charset=utf-8"}
_RANGE = re.compile(r"bytes=(?:([0-9]{1,18})-([0-9]{0,18})|-([0-9]{1,18}))")


def artifact_response(request: Request, storage: Storage, run: RunRow, name: str) -> Response:
    suffix = PurePosixPath(name).suffix
    media_type = _MEDIA_TYPES.get(suffix, "application/octet-stream")
    headers = {
        "Content-Disposition": f'{"inline" if suffix == ".html" else "attachment"}; filename="{name}"',
        # The page holds names from a user's model: it gets neither scripts nor this server's origin.
        "Content-Security-Policy": "sandbox",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "private, no-store",
    }
    names = run.id, str(run.attempt), name
    size = storage.size(*names)
    if (path := storage.local_path(*names)) and "range" not in request.headers:
        return FileResponse(path, headers=headers, media_type=media_type)
    part = _asked_part(request, size)
    start, end = part or (0, size)
    headers |= {"Accept-Ranges": "bytes", "Content-Length": str(end - start)}
    if part:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    return StreamingResponse(storage.chunks(*names, start=start, end=end), 206 if part else 200, headers, media_type)


def _asked_part(request: Request, size: int) -> tuple[int, int] | None:
    """One range is honoured. An artifact never changes, so If-Range always holds."""
    match = _RANGE.fullmatch(request.headers.get("range", ""))
    if not match:
        return None
    first, last, tail = match.groups()
    start, end = (max(size - int(tail), 0), size) if tail else (int(first), min(int(last or size) + 1, size))
    if start >= end:
        raise ProblemError(Problem.plain(416, f"the file has {size:,} bytes"), {"Content-Range": f"bytes */{size}"})
    return start, end
