"""A real S3 server on loopback: SeaweedFS, which `make tools` installs, and a proxy that restricts it."""

import http.client
import json
import os
import subprocess
import uuid
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from pyarrow import fs

from mock_servers import Handler, serve
from processes import free_ports, tool, wait_for

WEED = tool("weed")
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "bidray-tests",
    "AWS_SECRET_ACCESS_KEY": "only-for-this-server",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextmanager
def s3_server(folder):
    """Yield a function that gives the URI of a new folder. The credentials are in the environment meanwhile."""
    key = {"accessKey": ENVIRONMENT["AWS_ACCESS_KEY_ID"], "secretKey": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "tests", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *(WEED, "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 'users.json'}", "-ip=127.0.0.1"),
        *("-master.telemetry=false", "-master.raftHashicorp", "-s3.port.iceberg=0", "-volume.minFreeSpace=0"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=16", *(f"-{name}={port}" for name, port in ports.items())),
    ]
    endpoint = f"127.0.0.1:{ports['s3.port']}"
    with (folder / "log").open("w") as log, patch.dict(os.environ, ENVIRONMENT):
        one_volume = {**os.environ, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # growing more waits 15 s for peers
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=one_volume)
        try:
            once = fs.AwsStandardS3RetryStrategy(max_attempts=1)
            store = fs.S3FileSystem(
                endpoint_override=endpoint, scheme="http", allow_bucket_creation=True, retry_strategy=once
            )

            def takes_files():
                assert server.poll() is None, (folder / "log").read_text()
                try:
                    store.create_dir("bidray")
                    with store.open_output_stream("bidray/ready") as stream:
                        stream.write(b"x" * 4096)
                except OSError:
                    return False
                return True

            wait_for(takes_files)
            yield lambda: f"s3://bidray/{uuid.uuid4().hex[:8]}?endpoint_override={endpoint}&scheme=http"
        finally:
            server.kill()
            server.wait()
            for name, port in ports.items():
                Path(f"/tmp/seaweedfs-{name.replace('.port', '').replace('.', '-')}-{port}.sock").unlink(
                    missing_ok=True
                )


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if WEED is None:
        pytest.skip("SeaweedFS is not installed; run `make tools`")
    with s3_server(tmp_path_factory.mktemp("s3")) as new_folder:
        yield new_folder


class PrefixPolicyProxy(Handler):
    """Forwards only what an IAM policy for `server.prefix` allows, at its strictest: an absent key gives 403 too.

    If `server.read_failure` is a status and an error code, it answers every GetObject with them.
    """

    def respond(self, path, query, body):
        key = unquote(path).removeprefix("/bidray").removeprefix("/")
        is_batch_delete = "delete" in query
        if not (key or query.get("prefix", "")).startswith(self.server.prefix) and not is_batch_delete:
            return self.format_error(403, "AccessDenied")
        if self.server.read_failure and self.command == "GET" and key:
            return self.format_error(*self.server.read_failure)
        with closing(http.client.HTTPConnection(self.server.upstream, timeout=20)) as connection:
            connection.request(
                self.command, self.path, body, dict(self.headers), encode_chunked="Transfer-Encoding" in self.headers
            )
            response = connection.getresponse()
            content = response.read()
        if response.status == 404:
            return self.format_error(403, "AccessDenied")
        return response.status, content, {k: v for k, v in response.getheaders() if k != "Transfer-Encoding"}

    def format_error(self, status, code):
        return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), {}


@pytest.fixture
def restricted_s3(s3):
    """The proxy. Its `prefix_uri` is that of the permitted prefix, which is empty."""
    uri = s3()
    upstream = parse_qs(urlsplit(uri).query)["endpoint_override"][0]
    prefix = urlsplit(uri).path.removeprefix("/") + "/"
    with serve(PrefixPolicyProxy, upstream=upstream, prefix=prefix, read_failure=None) as proxy:
        proxy.prefix_uri = uri.replace(upstream, proxy.endpoint)
        yield proxy
