"""Mocks of GCS and Azure."""

import subprocess
import sys
import uuid

import pyarrow as pa
import pytest
from pyarrow import fs

import mock_servers
from bidray_envs.storage import Location


@pytest.fixture(scope="module")
def gcs():
    """Yield a function that gives the URI of a new directory. Anonymous access looks for no credentials.

    The server needs a process of its own, because Arrow holds the GIL during some requests.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, mock_servers.__file__], text=True, **pipes) as server:
        query = f"endpoint_override={server.stdout.readline().strip()}&scheme=http&retry_limit_seconds=0.5"
        yield lambda: f"gs://anonymous@bucket/{uuid.uuid4().hex[:8]}?{query}"


class FlatAzureHandler(fs.FSSpecHandler):
    """Azure without a hierarchical namespace, for which Arrow has no `move`."""

    def move(self, source_path, destination_path):
        raise pa.ArrowNotImplementedError("FileSystem::Move() is not implemented")


def make_azure_location(directory):
    from fsspec.implementations.local import LocalFileSystem

    filesystem = fs.PyFileSystem(FlatAzureHandler(LocalFileSystem(auto_mkdir=True)))
    return Location(f"abfs://container{directory}", str(directory), filesystem)
