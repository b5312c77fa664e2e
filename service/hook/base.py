"""The commit that growth is measured from."""

import os
from dataclasses import dataclass, field

from eaves import InvalidInputError, InvalidOptionError
from service.hook.git import Repository
from service.hook.lock import LOCK, Figures, LockRecord, parse_lock


@dataclass(frozen=True)
class BaseCommit:
    records: dict[str, LockRecord] = field(default_factory=dict)
    missing: str | None = None
    """Why there is nothing to compare with."""

    def figures(self, output: str, record: LockRecord) -> Figures | None:
        """Those of this output, or else of the one that it was renamed from."""
        if output in self.records:
            return self.records[output].figures
        for old in self.records.values():
            same_source = old.source == record.source or old.inputs[old.source] == record.inputs[record.source]
            if same_source and old.options == record.options:
                return old.figures
        return None


def committed_records(repository: Repository, commit: str, prefix: str) -> dict[str, LockRecord]:
    try:
        return parse_lock(repository.content(commit, prefix + LOCK))
    except InvalidInputError:
        return {}  # The commit that repairs a damaged record must be able to pass.


def read_base(repository: Repository | None, prefix: str, asked: str | None) -> BaseCommit:
    if repository is None:
        return BaseCommit(missing="this is not a git repository")
    revision = asked or _pull_request_base()
    if revision is None:
        return BaseCommit(committed_records(repository, "HEAD", prefix))
    commit = repository.find(f"{revision}^{{commit}}")
    if not commit:
        if asked and repository.text("rev-parse", "--is-shallow-repository") != "true":
            raise InvalidOptionError(f"--base {asked} names no commit in this repository")
        return BaseCommit(
            missing=f"this clone lacks the base commit {revision}; fetch it, or clone with the whole history"
        )
    # A shallow clone may hold both commits and not the one where they part.
    fork = repository.find("HEAD") and repository.text("merge-base", commit, "HEAD", fine=1)
    return BaseCommit(committed_records(repository, fork or commit, prefix))


def _pull_request_base() -> str | None:
    if branch := os.environ.get("GITHUB_BASE_REF"):
        return f"origin/{branch}"
    return os.environ.get("CI_MERGE_REQUEST_DIFF_BASE_SHA") or None
