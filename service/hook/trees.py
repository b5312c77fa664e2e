"""A project's files, as they lie on disk or as they are staged. Names are POSIX paths from the project's folder."""

import hashlib
import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory

from eaves import InvalidInputError
from service.hook.git import Repository

POINTER_BYTES = 1024
_POINTER = re.compile(rb"version https://git-lfs\S+\r?\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\r?\nsize \d+\s*")
_BINARY = re.compile(rb"[\x00-\x08]")
_CHUNK_BYTES = 1 << 20


def pointed_digest(start: bytes) -> str | None:
    """The SHA-256 that a Git LFS pointer holds."""
    pointer = _POINTER.fullmatch(start[:POINTER_BYTES])
    return pointer[1].decode() if pointer else None


def is_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return pointed_digest(file.read(POINTER_BYTES)) is not None


def digests(path: Path) -> tuple[str, ...]:
    """The SHA-256 to record, then any other that stands for the same file.

    Text is recorded with LF endings. LFS knows it by its exact bytes, so their hash counts too.
    """
    exact, with_lf = hashlib.sha256(), hashlib.sha256()
    with path.open("rb") as file:
        chunk = file.read(_CHUNK_BYTES)
        if pointed := pointed_digest(chunk):
            return (pointed,)
        is_text = not _BINARY.search(chunk)
        while chunk:
            if is_text:
                chunk += file.read(1) if chunk.endswith(b"\r") else b""
                with_lf.update(chunk.replace(b"\r\n", b"\n"))
            exact.update(chunk)
            chunk = file.read(_CHUNK_BYTES)
    return (with_lf.hexdigest(), exact.hexdigest()) if is_text else (exact.hexdigest(),)


_SYMLINK = "120000"
_MOST_LINKS = 40
_EMPTY_BLOBS = ("e69de29bb2d1d6434b8b29ae775ad8c2e48c5391", "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7749120a3")
"""How the ids of an empty file start, under SHA-1 and SHA-256."""


class Tree(ABC):
    def __init__(self, folder: Path, repository: Repository | None) -> None:
        self.folder = folder
        self.prefix = "".join(f"{part}/" for part in folder.relative_to(repository.root).parts) if repository else ""
        """What goes before a name for git."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """What a wildcard can match."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def digests(self, name: str) -> tuple[str, ...]: ...

    @abstractmethod
    def _on_disk(self, name: str, scratch: Path) -> Path: ...

    def file(self, name: str, scratch: Path) -> Path:
        """A file with the real content. Those given the same `scratch` keep their places relative to each other."""
        path = self._on_disk(name, scratch)
        if is_pointer(path):
            raise InvalidInputError(f"{name} is a Git LFS pointer: fetch its content with `git lfs pull`")
        return path

    def differing(self, recorded: Mapping[str, str]) -> list[str]:
        """The files that are missing, or no longer have these hashes."""
        return [name for name, digest in recorded.items() if not self.has(name) or digest not in self.digests(name)]

    def _own(self, paths: Iterable[str]) -> list[str]:
        return [path.removeprefix(self.prefix) for path in paths if path.startswith(self.prefix)]


class WorkingTree(Tree):
    def __init__(self, folder: Path, repository: Repository | None) -> None:
        super().__init__(folder, repository)
        self.repository = repository

    @cached_property
    def names(self) -> list[str]:
        if self.repository is None:
            return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*")]
        return self._own(self.repository.items("ls-files", "--cached", "--others", "--exclude-standard"))

    @cached_property
    def left_out(self) -> set[str]:
        """What a sparse checkout has not put on disk, which is not the same as deleted."""
        lines = self.repository.items("ls-files", "-t") if self.repository else []
        return {name for name in self._own(line[2:] for line in lines if line[0] == "S") if not self.has(name)}

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def digests(self, name: str) -> tuple[str, ...]:
        return digests(self.folder / name)

    def _on_disk(self, name: str, scratch: Path) -> Path:
        if not self.has(name):
            raise InvalidInputError(f"{name} does not exist")
        return self.folder / name


class Index(Tree):
    """What the next commit will hold."""

    def __init__(self, folder: Path, repository: Repository) -> None:
        super().__init__(folder, repository)
        self.repository = repository
        self.working = WorkingTree(folder, repository)
        self._entries = {
            path: facts for facts, _, path in (line.partition("\t") for line in repository.items("ls-files", "--stage"))
        }
        self._changed = set(repository.items("diff", "--cached", "--name-only", "--no-renames", "--no-relative"))
        self._digests: dict[str, tuple[str, ...]] = {}

    @property
    def names(self) -> list[str]:
        return self._own(self._entries)

    @property
    def is_clean(self) -> bool:
        return not self._changed

    def changed(self, name: str) -> bool:
        """Whether it differs from the last commit."""
        return self.prefix + name in self._changed or self._followed(name) in self._changed

    def ignores(self, name: str) -> bool:
        """Whether .gitignore keeps it out. Git fails on a path through a symbolic link, which is refused elsewhere."""
        path = self.folder / name
        if self.has(name) or path.resolve() != path:
            return False
        feed = os.fsencode(f"./{self.prefix}{name}\0")
        return bool(self.repository.items("check-ignore", "--stdin", feed=feed, fine=1))

    def has(self, name: str) -> bool:
        path = self._followed(name)
        # `git add --intent-to-add` leaves an empty entry that no commit takes.
        return path in self._entries and (path in self._changed or not self._blob(path).startswith(_EMPTY_BLOBS))

    def read(self, name: str) -> bytes:
        return self.repository.run("cat-file", "blob", self._blob(self._followed(name)))

    def digests(self, name: str) -> tuple[str, ...]:
        if name not in self._digests:
            self._digests[name] = self.blob_digests(self._blob(self._followed(name)), name)
        return self._digests[name]

    def blob_digests(self, blob: str, name: str) -> tuple[str, ...]:
        """A pointer is read as it is, so that LFS fetches nothing."""
        small = int(self.repository.text("cat-file", "-s", blob)) < POINTER_BYTES
        if small and (pointed := pointed_digest(self.repository.run("cat-file", "blob", blob))):
            return (pointed,)
        with TemporaryDirectory(prefix="eaves-") as scratch:
            return digests(self._check_out(blob, self.prefix + name, Path(scratch, "blob")))

    def _on_disk(self, name: str, scratch: Path) -> Path:
        if not self.has(name):
            raise InvalidInputError(f"{name} is not part of this commit: stage it with `git add`")
        path = self._followed(name)
        copy = self._check_out(self._blob(path), path, scratch / self.prefix / name)
        # Where LFS is told to skip smudging, it gives a pointer even for a file that was just added.
        if is_pointer(copy) and not self.working.differing({name: digests(copy)[0]}):
            copyfile(self.folder / name, copy)
        return copy

    def _check_out(self, blob: str, path: str, copy: Path) -> Path:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("wb") as file:
            self.repository.run("cat-file", "--filters", f"--path={path}", blob, into=file)
        return copy

    def _blob(self, path: str) -> str:
        return self._entries[path].split()[1]

    def _followed(self, name: str) -> str:
        """The path in the repository, after symbolic links."""
        path = posixpath.normpath(self.prefix + name)
        for _ in range(_MOST_LINKS):
            if not self._entries.get(path, "").startswith(_SYMLINK):
                return path
            target = os.fsdecode(self.repository.run("cat-file", "blob", self._blob(path)))
            path = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
        return ""
