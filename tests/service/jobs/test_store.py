import json
import os
from pathlib import Path

import pytest

from service.jobs.runner import Runner
from service.jobs.store import Job, Store
from service.problems import ProblemError
from service.settings import Settings

RECORD = json.loads((Path(__file__).parents[2] / "data/jobs/job_v1.json").read_text())


def plant(data_dir, **changes):
    folder = Store(data_dir).folder(RECORD["id"])
    folder.path.mkdir()
    folder.record.write_text(json.dumps(RECORD | changes))
    return folder.id


def test_a_version_1_record_is_read(tmp_path):
    job = Store(tmp_path).read(plant(tmp_path))
    assert (job.status, job.error.detail, job.created.year) == ("failed", "model.onnx is empty", 2026)


def test_a_newer_record_is_refused(tmp_path):
    with pytest.raises(ProblemError, match="newer Eaves"):
        Store(tmp_path).read(plant(tmp_path, version=2))


def test_a_job_left_running_by_an_earlier_server_has_failed(tmp_path):
    job = Runner(Settings(data_dir=tmp_path)).read(plant(tmp_path, status="running", error=None))
    assert (job.status, job.error.status) == ("failed", 503)


def test_only_old_idle_jobs_are_swept(tmp_path):
    store = Store(tmp_path)
    old, busy, fresh = folders = [store.new_folder() for _ in range(3)]
    for folder in folders:
        store.write(Job(id=folder.id))
    (foreign := tmp_path / "jobs/notes").mkdir()
    for path in (old.path, busy.path, foreign):
        os.utime(path, (0, 0))
    store.sweep(3600, {busy.id})
    assert set((tmp_path / "jobs").iterdir()) == {busy.path, fresh.path, foreign}
