"""The connection to SQLite or PostgreSQL, and its migrations."""

import secrets
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import structlog
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, create_engine, exc, func, make_url, select
from sqlalchemy.orm import Session

from eaves import InvalidOptionError
from service.problems import FULL_DISK, busy, problem_error

_WAIT_SECONDS = 30
_MIGRATION_LOCK = int.from_bytes(b"eaves")
_RESERVE_BYTES = 2 << 20
_POSTGRES_DISK_FULL = "53100"

_log = structlog.get_logger()


class Database:
    def __init__(self, url: str | None, default_file: Path) -> None:
        self._reserve = default_file.with_name("reserve")
        try:
            address = make_url(url) if url else URL.create("sqlite", database=str(default_file))
            if address.drivername in ("postgres", "postgresql"):
                address = address.set(drivername="postgresql+psycopg")
            self._is_sqlite = address.get_backend_name() == "sqlite"
            self.engine = create_engine(
                address,
                connect_args={"timeout" if self._is_sqlite else "connect_timeout": _WAIT_SECONDS},
                pool_pre_ping=not self._is_sqlite,
            )
            self._migrate()
        except CommandError:
            raise InvalidOptionError("the job store was written by a newer Eaves: upgrade this one") from None
        except exc.DBAPIError as error:
            raise InvalidOptionError(f"cannot open the job store's database: {error.orig}") from None
        except (exc.ArgumentError, ValueError) as error:
            raise InvalidOptionError(f"EAVES_DATABASE_URL is not a database's URL: {error}") from None
        # SQLite lets one connection write, and the others poll for their turn. A lock hands it over at once.
        self._write_lock: AbstractContextManager[object] = threading.Lock() if self._is_sqlite else nullcontext()

    @contextmanager
    def reading(self) -> Iterator[Session]:
        try:
            with Session(self.engine, expire_on_commit=False) as session, session.begin():
                yield session
        except (exc.OperationalError, exc.InterfaceError, exc.TimeoutError) as error:
            cause = getattr(error, "orig", error)
            _log.error("database failed", error=str(cause))
            code = getattr(cause, "sqlite_errorcode", None) or getattr(cause, "sqlstate", None)
            if code in (sqlite3.SQLITE_FULL, _POSTGRES_DISK_FULL):
                self._reserve.unlink(missing_ok=True)
                raise problem_error(507, FULL_DISK) from None
            raise busy(503, "the server cannot reach its database") from None

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """One transaction. In it, `with_for_update` holds a row on PostgreSQL, and SQLite is held whole."""
        with self._write_lock, self.reading() as session:
            if self._is_sqlite:
                session.connection().exec_driver_sql("BEGIN IMMEDIATE")
            yield session

    def keep_reserve(self) -> None:
        """Even deleting a job takes room. This file holds some, and gives it up when the disk is full."""
        has_room = shutil.disk_usage(self._reserve.parent).free > 4 * _RESERVE_BYTES
        if self._is_sqlite and has_room and not self._reserve.exists():
            self._reserve.write_bytes(secrets.token_bytes(_RESERVE_BYTES))  # Zeros might be compressed away.

    def _migrate(self) -> None:
        with self.engine.begin() as connection:
            # Several processes may start at once.
            if self._is_sqlite:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "service.jobs:migrations")
            command.upgrade(config, "head")
