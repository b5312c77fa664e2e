"""The life of a job, with a stand-in for the worker that does what the uploaded body says."""

import os
import sys
import time

import httpx
import pytest

STAND_IN = """
import os, signal, sys, time
from pathlib import Path

work = Path(sys.argv[2], "work")
order = (work / "upload/model").read_text()
if order == "crash":
    os.kill(os.getpid(), signal.SIGKILL)
if order == "exit":
    sys.exit(3)
(work / "stage").write_text(str(os.getpid()))
time.sleep(300)
"""


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setattr("service.jobs.process.WORKER", (sys.executable, "-c", STAND_IN))


def eventually(look):
    for _ in range(1200):
        if found := look():
            return found
        time.sleep(0.05)
    pytest.fail("it never happened")


def start(client, body):
    answer = client.post("/optimize", content=body, headers={"Prefer": "respond-async"})
    assert answer.status_code == 202
    return answer.headers["location"]


def worker_of(client, url):
    return int(eventually(lambda: client.get(url).json()["stage"]))


def assert_gone(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_crash_fails_that_job_alone(serve):
    client = serve()
    other = start(client, "hang")
    worker_of(client, other)
    for body, cause in (("crash", "worker died"), ("exit", "code 3")):
        answer = client.post("/optimize", content=body)
        assert answer.status_code == 500
        assert cause in answer.json()["detail"]
    assert client.get(other).json()["status"] == "running"
    assert client.get("/healthz").status_code == 200


def test_cancelling_kills_the_worker_and_frees_its_place(serve, tmp_path):
    client = serve(workers=1)
    first = start(client, "hang")
    pid = worker_of(client, first)
    second, third = start(client, "hang"), start(client, "hang")
    assert client.get(second).json()["status"] == "queued"
    for url in (second, first):
        assert client.delete(url).json()["status"] == "cancelled"
        assert client.get(url).json()["status"] == "cancelled"
    assert_gone(pid)
    worker_of(client, third)
    assert len(list(tmp_path.glob("data/jobs/*/work"))) == 1


def test_a_job_that_runs_too_long_is_stopped(serve):
    assert "EAVES_JOB_SECONDS" in serve(job_seconds=0.1).post("/optimize", content="hang").json()["detail"]


def test_a_job_ends_when_its_client_hangs_up(serve, tmp_path):
    client = serve()
    client.get("/healthz")
    with pytest.raises(httpx.ReadTimeout):
        client.post("/optimize", content="hang", timeout=httpx.Timeout(60, read=0.5))
    assert eventually(lambda: not any((tmp_path / "data/jobs").iterdir()))
