"""The connection to a cluster's Jobs API: where its requests may go, their retries, and its log stream."""

import asyncio
import io
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import aiohttp
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from bidray import cluster, console, ray_internals
from bidray_envs.errors import BidrayError, brief
from bidray_envs.storage import refuse_credentials

REPLY_TIMEOUT_SECONDS = 120
RECONNECT_TIMEOUT_SECONDS = 60
RETRY_INTERVAL_SECONDS = 1.0
_GATEWAY_ERRORS = (502, 503, 504)


class _Transport:
    """Sends a client's requests to `address` only. Once the cluster has answered, it retries after a lost connection.

    Every request is safe to repeat: a submission carries its own id, which the cluster accepts once.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._has_answered = False
        url = urlsplit(address)
        # A proxy can read the token in an http request, and cannot reach this machine's loopback interface.
        is_direct = url.scheme == "http" or _is_loopback(url.hostname or "")
        self._proxies = {url.scheme: ""} if is_direct else {}

    def send(self, request: Callable[..., requests.Response]) -> requests.Response:
        deadline = None
        while True:
            try:
                return self._send_once(request)
            except requests.RequestException as error:
                if not self._has_answered:
                    raise BidrayError(
                        f"Ray's Jobs API does not answer at {self._address}; check --address (usually port 8265) and"
                        " any port forward. Proxies are used for https addresses only"
                    ) from error
                if deadline is None:
                    deadline = time.monotonic() + RECONNECT_TIMEOUT_SECONDS
                    console.note(f"lost the connection to {self._address}; retrying for {RECONNECT_TIMEOUT_SECONDS} s")
                if time.monotonic() >= deadline:
                    raise BidrayError(
                        f"the cluster at {self._address} stopped answering, so the state of its jobs is unknown; check"
                        " its head node and any port forward, then run `bidray jobs list`"
                    ) from error
                time.sleep(RETRY_INTERVAL_SECONDS)

    def _send_once(self, request: Callable[..., requests.Response]) -> requests.Response:
        timeout = cluster.CONNECT_SECONDS, REPLY_TIMEOUT_SECONDS
        response = request(timeout=timeout, proxies=dict(self._proxies), allow_redirects=False)
        if response.is_redirect:
            target = brief(response.headers["Location"].partition("?")[0])
            raise BidrayError(f"{self._address} redirects to {target}; pass the dashboard's own URL as --address")
        if response.status_code in _GATEWAY_ERRORS:
            response.raise_for_status()
        self._has_answered = True
        return response


def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


@contextmanager
def open_client(address: str) -> Iterator[JobSubmissionClient]:
    """Yield a client of the dashboard at `address`, and turn its errors into `BidrayError`."""
    refuse_credentials(address)
    if not address.startswith(("http://", "https://")):
        raise BidrayError(f"--address must be the URL of Ray's dashboard, such as http://127.0.0.1:8265, got {address}")
    for handler in logging.getLogger("ray").handlers:
        handler.setLevel(logging.WARNING)  # the client logs each upload
    try:
        yield ray_internals.create_job_client(address, cluster.get_authorization_headers(), _Transport(address).send)
    except AuthenticationError:
        raise BidrayError(f"the cluster at {address} refused the token, or got none; {cluster.TOKEN_FIX}") from None
    except (RuntimeError, ValueError, requests.RequestException) as error:  # ValueError: a malformed URL or reply
        raise BidrayError(f"the request to {address} failed: {brief(error)}") from None


class LogPrinter:
    """Prints a job's log to standard output, each character once."""

    def __init__(self, client: JobSubmissionClient, quoted_id: str) -> None:
        self._client, self._quoted_id = client, quoted_id
        self._printed = io.StringIO()

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Print the log as it grows, from a background thread, until the block ends."""
        stop = threading.Event()
        thread = threading.Thread(target=asyncio.run, args=[self._stream_until(stop)], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def print_remainder(self) -> str:
        """Print what the stream has not delivered, and return the whole log."""
        self._print(self._client.get_job_logs(self._quoted_id), offset=0)
        return self._printed.getvalue()

    def _print(self, text: str, offset: int) -> None:
        """Print the new part of `text`, which starts at `offset` in the log."""
        new_text = text[self._printed.tell() - offset :]
        print(new_text, end="", flush=True)
        self._printed.write(new_text)

    async def _stream_until(self, stop: threading.Event) -> None:
        task = asyncio.create_task(self._stream_with_reconnects())
        await asyncio.to_thread(stop.wait)
        task.cancel()

    async def _stream_with_reconnects(self) -> None:
        while True:
            offset = 0  # each connection sends the log from its start
            with suppress(OSError, RuntimeError, aiohttp.ClientError):  # the caller's status requests report an outage
                async for text in self._client.tail_job_logs(self._quoted_id):
                    self._print(text, offset)
                    offset += len(text)
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)
