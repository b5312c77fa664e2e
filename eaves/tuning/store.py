"""Where this device's profile and kernel timings are kept. They hold for one kind of processor and one JAX."""

import hashlib
import os
import platform
from importlib.metadata import version
from pathlib import Path

from eaves.files import cache_folder, data_folder
from egraph.cost.profile import Profile, load_profile
from lowering.kernels.library import cpu_features


def device_key() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    digest = hashlib.sha256(cpu_features().encode()).hexdigest()[:8]
    return f"{platform.machine()}-{digest}-{cores}cores-jax{version('jaxlib')}"


def profile_path() -> Path:
    return data_folder() / "profiles" / f"{device_key()}.toml"


def timings_folder() -> Path:
    return cache_folder() / "timings" / device_key()


def cpu_profile(chosen: str | Path | None) -> Profile:
    """Unless one is chosen: the calibrated one, if this device has one."""
    return load_profile(chosen or (path if (path := profile_path()).exists() else "cpu"))
