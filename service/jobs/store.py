"""Job records, each a JSON file in its job's folder."""

import re
import shutil
import time
import uuid
from collections.abc import Container
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from eaves.files import replacing
from service.jobs.folder import JobFolder
from service.problems import Problem, problem_error

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]

_ID = re.compile("[0-9a-f]{32}")


class Job(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    id: str
    status: Status = "queued"
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    artifacts: list[str] = []
    error: Problem | None = None

    @property
    def finished(self) -> bool:
        return self.status not in ("queued", "running")

    def failed(self, problem: Problem) -> "Job":
        return self.model_copy(update={"status": "failed", "error": problem})


class Store:
    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir.absolute() / "jobs"
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def new_folder(self) -> JobFolder:
        folder = self.folder(uuid.uuid4().hex)
        folder.upload.mkdir(parents=True)
        return folder

    def folder(self, job_id: str) -> JobFolder:
        if not _ID.fullmatch(job_id):
            raise problem_error(404, f"{job_id!r} is not a job's id")
        return JobFolder(self._root / job_id)

    def read(self, job_id: str) -> Job:
        try:
            return Job.model_validate_json(self.folder(job_id).record.read_bytes())
        except FileNotFoundError:
            raise problem_error(404, f"there is no job {job_id}: it may have been deleted, or have expired") from None
        except ValidationError:
            raise problem_error(
                410, f"the record of job {job_id} is damaged, or is from a newer Eaves: post the model again"
            ) from None

    def write(self, job: Job) -> None:
        with replacing(self.folder(job.id).record) as file:
            file.write(job.model_dump_json(indent=2).encode())

    def delete(self, job_id: str) -> None:
        folder = self.folder(job_id)
        folder.record.unlink(missing_ok=True)  # First, so that no job is ever listed without its files.
        shutil.rmtree(folder.path, ignore_errors=True)

    def sweep(self, max_seconds: float, spared: Container[str]) -> None:
        """Delete the jobs that have not changed for this long."""
        for path in self._root.iterdir():
            with suppress(FileNotFoundError):
                expired = time.time() - path.stat().st_mtime > max_seconds
                if expired and _ID.fullmatch(path.name) and path.name not in spared:
                    self.delete(path.name)
