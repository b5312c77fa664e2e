"""Errors as RFC 9457 problem documents."""

import errno
from http import HTTPStatus
from typing import Self

from pydantic import BaseModel, ConfigDict

import eaves

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

_REFUSALS: dict[type[eaves.EavesError], tuple[str, str]] = {
    eaves.InvalidModelError: ("invalid-model", "The file is not a valid model"),
    eaves.UnsupportedModelError: ("unsupported-model", "The target cannot run this model"),
    eaves.InvalidOptionError: ("invalid-option", "An option is not valid"),
    eaves.InvalidInputError: ("invalid-input", "The arrays do not fit the model"),
    eaves.VerificationError: ("verification-failed", "The result differs from the model"),
    eaves.EavesError: ("refused", "The job is refused"),
}


class Problem(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    type: str = "about:blank"
    """For a refusal, `urn:eaves:problem:` and its kind."""
    title: str
    status: int
    detail: str
    """The cause and the remedy."""
    instance: str | None = None
    """The URL of the job, if one was made."""

    @classmethod
    def plain(cls, status: int, detail: str) -> Self:
        return cls(title=HTTPStatus(status).phrase, status=status, detail=detail)

    @classmethod
    def from_error(cls, error: Exception) -> Self:
        if isinstance(error, eaves.EavesError):
            kind, title = next(words for type_, words in _REFUSALS.items() if isinstance(error, type_))
            return cls(type=f"urn:eaves:problem:{kind}", title=title, status=422, detail=str(error))
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            return cls.plain(507, "the server's disk is full")
        if isinstance(error, MemoryError):
            return cls.plain(500, "the server ran out of memory")
        return cls.plain(500, f"internal error ({type(error).__name__}): the server's log has the traceback")


class ProblemError(Exception):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.detail)
        self.problem = problem


def problem_error(status: int, detail: str) -> ProblemError:
    return ProblemError(Problem.plain(status, detail))
