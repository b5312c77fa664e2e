"""The service's settings, read from `EAVES_*` variables."""

from pathlib import Path

from platformdirs import user_data_path
from pydantic import ByteSize, Field, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict

_GIB = 2**30


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="EAVES_", env_ignore_empty=True, allow_inf_nan=False, frozen=True)

    data_dir: Path = Field(default_factory=lambda: user_data_path("eaves", appauthor=False))
    max_upload: ByteSize = ByteSize(16 * _GIB)
    max_unpacked: ByteSize = ByteSize(32 * _GIB)
    workers: PositiveInt = 2
    job_seconds: PositiveFloat = 3600
    keep_hours: PositiveFloat = 24
