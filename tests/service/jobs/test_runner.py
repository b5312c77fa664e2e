"""The life of a job, with a stand-in for the worker that does what the uploaded body says."""

import errno
import os
import shutil
import signal
from types import SimpleNamespace

import httpx
import pytest

from tests.service.helpers import eventually, finished, is_gone, problem, stand_in_of, start, stored_files

pytestmark = pytest.mark.usefixtures("stand_in")


def made_by(client, body):
    job = client.post("/optimize", content=body).raise_for_status().json()
    return client.get(job["artifacts"]["made.json"]).json()[0]


def test_a_worker_is_kept_warm_and_replaced_if_it_dies_while_idle(serve):
    client = serve()
    pid = made_by(client, "one")
    assert "./model is refused" in problem(client.post("/optimize", content="refuse"), 422)
    assert made_by(client, "two") == pid
    os.kill(pid, signal.SIGKILL)
    assert made_by(client, "three") != pid


def test_a_crash_fails_that_job_alone_and_at_once(serve, tmp_path):
    client = serve(workers=2)
    other = start(client, "hang")
    pid = stand_in_of(client, other)
    for body, cause in (("signal SIGABRT", "worker died (Abort"), ("exit", "code 3"), ("raise", "(KeyError)")):
        detail = problem(client.post("/optimize", content=body), 500)
        assert cause in detail
        assert str(tmp_path) not in detail
    assert stand_in_of(client, other) == pid
    eventually(
        lambda: 'eaves_attempt_seconds_count{outcome="failed",platform="cpu"} 3.0' in client.get("/metrics").text
    )


def test_a_killed_worker_costs_its_job_one_attempt(serve, tmp_path):
    client = serve(max_attempts=2)
    job = start(client, f"wait {tmp_path}/go")
    os.kill(pid := stand_in_of(client, job), signal.SIGKILL)
    stand_in_of(client, job, other_than=pid)
    (tmp_path / "go").touch()
    assert finished(client, job)["status"] == "succeeded"
    assert "after 2 attempts" in problem(client.post("/optimize", content="signal SIGKILL"), 500)


def test_workers_that_are_killed_as_they_start_cost_no_job_an_attempt(serve, tmp_path, monkeypatch):
    (faults := tmp_path / "faults").mkdir()
    monkeypatch.setenv("STAND_IN_FAULTS", str(faults))
    monkeypatch.setattr("service.jobs.process._STARTS", 1)
    client = serve(max_attempts=1)
    pid = made_by(client, "one")
    (faults / "first").touch()
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: is_gone(pid))
    assert made_by(client, "two") != pid
    assert not any(faults.iterdir())


def test_cancelling_kills_the_worker_and_frees_its_place(serve, tmp_path):
    client = serve()
    first = start(client, "hang 1")
    pid = stand_in_of(client, first)
    second, third = start(client, "hang 2"), start(client, "hang 3")
    assert client.get(second).json()["status"] == "queued"
    for url in (second, first):
        assert client.delete(url).json()["status"] == "cancelled"
        assert client.get(url).json()["status"] == "cancelled"
    stand_in_of(client, third)
    assert is_gone(pid)
    assert len(list(tmp_path.glob("data/service/runs/*"))) == 1
    client.delete(first)
    problem(client.get(first), 404)


def test_a_job_that_runs_too_long_is_stopped(serve):
    answer = serve(job_seconds=0.2).post("/optimize", content="hang")
    assert "EAVES_JOB_SECONDS" in problem(answer, 422)
    assert answer.json()["type"].endswith("time-limit")


def test_the_memory_limit_counts_what_is_used_and_not_what_is_reserved(serve):
    client = serve(job_memory="200MiB")
    assert client.post("/optimize", content=f"reserve {64 << 30}").json()["status"] == "succeeded"
    assert "EAVES_JOB_MEMORY" in problem(client.post("/optimize", content=f"eat {250 << 20}"), 422)
    assert client.post("/optimize", content="fine").json()["status"] == "succeeded"


def test_a_job_ends_when_its_client_hangs_up(serve, tmp_path):
    client = serve()
    with pytest.raises(httpx.ReadTimeout):
        client.post("/optimize", content="hang", timeout=httpx.Timeout(60, read=1))
    assert eventually(lambda: not stored_files(tmp_path / "data"))


def test_a_full_queue_refuses_only_new_work(serve):
    client = serve(max_queue=1)
    client.post("/optimize", content="known")
    stand_in_of(client, start(client, "hang"))
    waiting = start(client, "waits")
    answer = client.post("/optimize", content="one too many")
    assert "EAVES_MAX_QUEUE" in problem(answer, 429)
    assert int(answer.headers["retry-after"]) > 0
    assert client.post("/optimize", content="known").json()["cached"]
    assert 'eaves_unfinished_jobs{platform="cpu",status="queued"} 1.0' in client.get("/metrics").text
    client.delete(waiting)
    start(client, "one too many")


def test_a_full_disk_is_named_and_spoils_nothing(serve, tmp_path, monkeypatch):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    client = serve()
    kept = client.post("/optimize", content="kept").json()
    eventually(lambda: len(stored_files(tmp_path / "data")) == 2)
    assert "disk is full" in problem(client.post("/optimize", content="fill"), 507)
    for owner, name, fault in ((os, "fsync", no_room), (shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fault)
            assert "disk is full" in problem(client.post("/optimize", content="new"), 507)
    eventually(lambda: len(stored_files(tmp_path / "data")) == 2)
    assert client.get(kept["artifacts"]["model.eaves"]).text == "kept"
    assert client.post("/optimize", content="new").json()["status"] == "succeeded"
