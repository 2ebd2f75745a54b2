"""The Jobs API client, against a mock dashboard on loopback."""

import asyncio
import threading
from contextlib import contextmanager

import pytest
from aiohttp import web

import bidray
from bidray import jobs
from bidray.jobs import client
from bidray_envs.errors import BidrayError
from ray_cluster import use_token

TOKEN = "0123456789abcdef"
LOG = "first line\nsecond line\n"


class MockDashboard:
    """A Jobs API with one job. `faults` maps "METHOD last-path-segment" to the handlers that answer first, in order."""

    def __init__(self):
        self.requests, self.faults, self.submission_ids, self.status = [], {}, [], "SUCCEEDED"

    async def handle(self, request):
        self.requests.append(request)
        name = request.path.rstrip("/").rpartition("/")[2]
        if faults := self.faults.get(f"{request.method} {name}"):
            return await faults.pop(0)(request)
        if name == "version":
            return web.json_response({"version": "4", "ray_version": "2.61.0"})
        if name == "jobs":
            return await self.accept_job(request) if request.method == "POST" else web.json_response([])
        if name == "logs":
            return web.json_response({"logs": LOG})
        if name == "tail":
            socket = await send_log(request, LOG)
            self.status = "SUCCEEDED"
            return socket
        job = {"type": "SUBMISSION", "submission_id": name, "entrypoint": "bidray", "status": self.status}
        return web.json_response(job, status=404 if name == "absent" else 200)

    async def accept_job(self, request):
        submission_id = (await request.json())["submission_id"]
        if submission_id in self.submission_ids:
            return web.Response(status=500, text=f"ValueError: Job with submission_id {submission_id} already exists.")
        self.submission_ids.append(submission_id)
        return web.json_response({"job_id": submission_id, "submission_id": submission_id})


async def send_log(request, text):
    socket = web.WebSocketResponse()
    await socket.prepare(request)
    await socket.send_str(text)
    return socket


async def drop_connection(request):
    request.transport.close()
    return web.Response()


def respond_with(status, **headers):
    async def respond(request):
        return web.Response(status=status, headers=headers)

    return respond


@contextmanager
def serve_dashboard():
    dashboard, loop = MockDashboard(), asyncio.new_event_loop()
    runner = web.ServerRunner(web.Server(dashboard.handle, loop=loop), shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    dashboard.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield dashboard
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def dashboard(monkeypatch):
    monkeypatch.setattr(client, "RETRY_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(jobs, "POLL_SECONDS", 0.01)
    with use_token(TOKEN), serve_dashboard() as dashboard:
        yield dashboard


@pytest.fixture
def other_server():
    with serve_dashboard() as server:
        yield server


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"])
def test_the_environment_does_not_divert_requests(dashboard, other_server, monkeypatch, variable):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.setenv(variable, other_server.url)
    dashboard.status = "RUNNING"
    assert jobs.logs("job", address=dashboard.url, follow=True)["logs"] == LOG
    assert {request.headers["Authorization"] for request in dashboard.requests} == {f"Bearer {TOKEN}"}
    assert other_server.requests == []


@pytest.mark.parametrize(
    ("address", "may_use_proxy"),
    [
        ("http://ray.example:8265", False),
        ("https://ray.example", True),
        ("https://localhost:8265", False),
        ("https://127.0.0.2:8265", False),
        ("https://[::1]:8265", False),
    ],
)
def test_only_remote_https_may_use_a_proxy(address, may_use_proxy):
    def request(proxies, **_):  # sends nothing
        raise LookupError(proxies)

    with pytest.raises(LookupError) as caught:
        client._Transport(address).send(request)
    assert caught.value.args[0] == ({} if may_use_proxy else {address.partition(":")[0]: ""})


def test_redirects_do_not_carry_the_token_elsewhere(dashboard, other_server):
    dashboard.faults["GET jobs"] = [respond_with(307, Location=f"{other_server.url}/api/jobs/")]
    with pytest.raises(BidrayError, match=f"redirects to {other_server.url}"):
        jobs.list_jobs(address=dashboard.url)
    assert other_server.requests == []

    dashboard.status = "RUNNING"
    dashboard.faults["GET tail"] = [respond_with(307, Location=f"{other_server.url}/tail")]
    other_server.faults["GET tail"] = [respond_with(404)]
    assert jobs.logs("job", address=dashboard.url, follow=True)["logs"] == LOG
    assert not any("Authorization" in request.headers for request in other_server.requests)


def test_following_survives_dropped_connections_and_prints_the_log_once(dashboard, capsys):
    async def drop_within_log(request):
        socket = await send_log(request, LOG[:14])
        request.transport.close()
        return socket

    dashboard.status = "RUNNING"
    dashboard.faults["GET tail"] = [drop_within_log, respond_with(502), drop_connection]
    dashboard.faults["GET job"] = [dashboard.handle, drop_connection, respond_with(503)]
    dashboard.faults["GET logs"] = [drop_connection]
    state = jobs.logs("job", address=dashboard.url, follow=True)
    assert (state["status"], state["logs"], capsys.readouterr().out) == ("SUCCEEDED", LOG, LOG)
    assert not any(dashboard.faults.values())


def test_a_submission_whose_reply_is_lost_runs_once(dashboard, tmp_path):
    async def accept_and_drop(request):
        await dashboard.accept_job(request)
        return await drop_connection(request)

    dashboard.faults["POST jobs"] = [accept_and_drop]
    state = bidray.submit(["inspect", tmp_path], address=dashboard.url)
    assert (state["status"], [state["id"]]) == ("SUCCEEDED", dashboard.submission_ids)


def test_a_lost_head_is_reported_without_claiming_that_the_job_runs(dashboard, monkeypatch, capsys):
    async def answer_then_stop(request):
        response = await dashboard.handle(request)
        dashboard.faults["GET job"] = [drop_connection] * 1_000
        return response

    monkeypatch.setattr(client, "RECONNECT_TIMEOUT_SECONDS", 0.1)
    dashboard.faults["GET job"] = [answer_then_stop]
    with pytest.raises(BidrayError, match="stopped answering, so the state of its jobs is unknown"):
        jobs.logs("job", address=dashboard.url, follow=True)
    assert capsys.readouterr().err == f"lost the connection to {dashboard.url}; retrying for 0.1 s\n"


def test_following_works_inside_a_running_event_loop(dashboard):
    async def follow():  # as in a notebook
        return jobs.logs("job", address=dashboard.url, follow=True)

    assert asyncio.run(follow())["logs"] == LOG


def test_an_unknown_job_is_named(dashboard):
    with pytest.raises(BidrayError, match="no job 'absent'"):
        jobs.status("absent", address=dashboard.url)
