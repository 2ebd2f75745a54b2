import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import bidray
from bidray import checkpoints
from bidray_envs import storage
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError, StorageError
from bidray_envs.output import all_or_nothing, new_file
from bidray_envs.storage import Location, claim, lease
from mock_stores import gcs, make_azure_location  # noqa: F401
from processes import wait_for
from s3 import restricted_s3, s3  # noqa: F401

HOLDER = """
import sys
from bidray_envs import storage
storage.lease.HEARTBEAT_SECONDS = 0.2
out = storage.Location.of(sys.argv[1])
with storage.claim(out), (out / "half").writing() as stream:
    stream.write(b"x")
    (out / "whole").write_bytes(b"x")
    print("holding", flush=True)
    input()
"""
KILLED_WRITER = """
import os, signal, sys
from bidray_envs.output import all_or_nothing
from bidray_envs.storage import Location
out = Location.of(sys.argv[1])
with all_or_nothing(out), (out / "curves" / "incomplete").writing():
    (out / "trajectories" / "complete").write_bytes(b"x")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(params=["local", "s3", "restricted-s3", "gcs", "azure"])
def out(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.2)
    match request.param:
        case "local":
            return Location.of(tmp_path / "out")
        case "s3":
            return Location.of(request.getfixturevalue("s3")())
        case "restricted-s3":
            return Location.of(request.getfixturevalue("restricted_s3").prefix_uri)
        case "gcs":
            return Location.of(request.getfixturevalue("gcs")())
        case "azure":
            return make_azure_location(tmp_path / "out")


def write_as_user(file):
    """Write `file` as another program would, so that bidray does not track it."""
    file.touch()


def content(folder):
    """The top-level names of the files under `folder`, apart from locks."""
    return sorted({path.partition("/")[0] for path in folder.list_files() if not path.startswith(storage.LOCK)})


def test_a_file_appears_whole_or_not_at_all(out):
    file = out / "deep" / "file"
    file.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), file.writing() as stream:
        stream.write(b"new")
        assert file.read_bytes() == b"old"
        raise KeyboardInterrupt
    assert file.read_bytes() == b"old"
    assert file.parent.listing() == {"file": 3}
    assert file.parent.parent == out


def test_an_existing_folder_is_claimed_only_to_resume(out):
    with claim(out):
        pass
    with claim(out):
        (out / "file").write_bytes(b"x")
    with pytest.raises(BidrayError, match="already exists"), claim(out):
        pass
    with claim(out, resume=True):
        assert content(out) == ["file"]


@pytest.mark.parametrize("out", ["local", "s3"], indirect=True)
def test_a_live_command_keeps_others_out_and_a_killed_one_does_not(out, monkeypatch):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, str(out)], **pipes) as holder:
        assert holder.stdout.readline() == b"holding\n"
        with pytest.raises(BidrayError, match="another command is writing"), claim(out, resume=True):
            pass
        holder.kill()
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.0)
    with claim(out, resume=True):
        assert content(out) == ["whole"]


def test_of_commands_that_start_together_exactly_one_writes(out):
    def attempt(name):
        try:
            with claim(out):
                time.sleep(0.2)
                (out / name).write_bytes(b"x")
        except BidrayError:
            return 0
        return 1

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(attempt, "abcd")) == len(content(out)) == 1


def test_subdirectories_are_listed_and_removed(out):
    for relative_path in ("parts/a", "parts/deep/b", "c"):
        (out / relative_path).write_bytes(b"xy")
    assert out.listing() == {"c": 2, "parts": None}
    assert out.list_files() == ["c", "parts/a", "parts/deep/b"]
    (out / "parts").remove()
    assert out.list_files() == ["c"]
    out.remove()
    with claim(out):
        assert not content(out)


def test_interruption_deletes_only_the_files_that_the_command_wrote(out):
    with pytest.raises(KeyboardInterrupt), all_or_nothing(out):
        for relative_path in ("manifest.json", "curves/0.parquet", "trajectories/0.parquet"):
            (out / relative_path).write_bytes(b"x")
        write_as_user(out / "notes.txt")
        write_as_user(out / "curves" / "notes.txt")
        with (out / "impressions" / "0.parquet").writing():
            raise KeyboardInterrupt
    assert out.list_files() == ["curves/notes.txt", "notes.txt"]


@pytest.mark.parametrize("existed", [False, True])
def test_failure_leaves_a_directory_as_it_was(tmp_path, existed):
    directory = tmp_path / "out"
    if existed:
        directory.mkdir()
    out = Location.of(directory)
    with pytest.raises(StorageError, match="the disk is full"), all_or_nothing(out):
        (out / "curves" / "0.parquet").write_bytes(b"x")
        with (out / "data").stage_directory() as staging_directory:
            (staging_directory / "episode").touch()
        raise OSError(errno.ENOSPC, "raised by a scratch file")
    assert list(tmp_path.rglob("*")) == [directory] * existed


def test_a_file_that_appears_in_the_output_meanwhile_is_not_overwritten(out):
    with pytest.raises(BidrayError, match=r"guide\.json.* already exists"), all_or_nothing(out):
        write_as_user(out / "guide.json")
        (out / "guide.json").write_bytes(b"x")
    assert out.list_files() == ["guide.json"] and (out / "guide.json").size() == 0


@pytest.mark.parametrize("out", ["local", "s3"], indirect=True)
def test_retry_after_sigkill_replaces_the_partial_output_and_keeps_other_files(out, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, str(out)]).returncode == -9
    assert "trajectories/complete" in out.list_files()
    write_as_user(out / "notes.txt")
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    with all_or_nothing(out):
        (out / "manifest.json").write_bytes(b"x")
    assert content(out) == ["manifest.json", "notes.txt"]
    with pytest.raises(BidrayError, match="already exists"), all_or_nothing(out):
        pass
    assert content(out) == ["manifest.json", "notes.txt"]


def test_of_concurrent_writers_of_one_new_file_exactly_one_succeeds(out):
    files = {name: new_file(out / "export.csv") for name in (b"a", b"b", b"c")}

    def write_file(name):
        try:
            files[name].write_bytes(name)
        except BidrayError:
            return None
        return name

    with ThreadPoolExecutor(3) as threads:
        assert list(filter(None, threads.map(write_file, files))) == [(out / "export.csv").read_bytes()]
    assert out.list_files() == ["export.csv"]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_new_file_overwrites_nothing_and_removes_its_stale_temporary_files(tmp_path, monkeypatch, has_hard_links):
    def refuse_link(*paths):
        raise OSError(errno.EPERM, "no hard links")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse_link)
    own_stale_file, other_file = (tmp_path / f".{name}.{'0' * 32}.tmp" for name in ("a.csv", "b.csv"))
    own_stale_file.touch()
    other_file.touch()
    first, second = (new_file(Location.of(tmp_path / "a.csv")) for _ in range(2))
    first.write_bytes(b"first")
    with pytest.raises(BidrayError, match="already exists"):
        second.write_bytes(b"second")
    assert first.read_bytes() == b"first"
    assert sorted(tmp_path.iterdir()) == [other_file, tmp_path / "a.csv"]


@pytest.mark.parametrize("suffix", ["", "/below"])
def test_an_output_path_that_names_a_file_is_refused(small_dataset, tmp_path, suffix):
    file = tmp_path / "notes.txt"
    file.write_text("mine")
    out = f"{file}{suffix}"
    for command in (
        lambda: bidray.simulate(days=1, out=out, volume=100),
        lambda: bidray.simulate(days=1, out=out, volume=100, resume=True),
        lambda: bidray.export(small_dataset, "auctionnet", out),
        lambda: bidray.export(small_dataset, "auctionnet", f"{out}/steps.csv"),
    ):
        with pytest.raises(BidrayError, match=r"notes\.txt.*(is a file|Not a directory)"):
            command()
    assert file.read_text() == "mine"


@pytest.mark.parametrize("out", ["restricted-s3", "gcs", "azure"], indirect=True)
def test_import_to_an_object_store_matches_a_local_import(out, make_dataset, tmp_path):
    bidray.export(make_dataset(days=2, volume=500, advertisers=4), "auctionnet", tmp_path / "steps.csv")
    expected = bidray.import_logs(tmp_path / "steps.csv", tmp_path / "local")
    assert bidray.import_logs(tmp_path / "steps.csv", out)["fingerprint"] == expected["fingerprint"]
    assert content(out) == ["manifest.json", "trajectories"]
    assert len(Dataset.open(out).load([0, 1])) == 8


def test_a_failed_minari_export_leaves_nothing(small_dataset, tmp_path):
    from bidray_envs.gym.to_minari import export_minari

    def interrupt(episode_count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_minari(Dataset.open(small_dataset), Location.of(tmp_path / "out"), interrupt)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_is_restored_unless_corrupt(out):
    def save_to_path(path):
        (Location.of(path) / "learner" / "state.pkl").write_bytes(b"weights")

    def restore_from_path(path):
        restored.append((Location.of(path) / "learner" / "state.pkl").read_bytes())

    restored = []
    for name in ("10", "20", "20"):
        checkpoints.save_checkpoint(save_to_path, out / name)
    write_as_user(out / "backup" / "state.pkl")
    checkpoints.remove_checkpoints(out, keep="20")
    assert content(out) == ["20", "backup"]
    checkpoints.restore_checkpoint(restore_from_path, out / "20")
    (out / "20" / "learner" / "state.pkl").write_bytes(b"we\0\0hts")
    with pytest.raises(checkpoints.CorruptCheckpointError):
        checkpoints.restore_checkpoint(restore_from_path, out / "20")
    assert restored == [b"weights"]


def test_a_failed_request_is_not_reported_as_corruption(restricted_s3, make_dataset):  # noqa: F811
    root = Location.of(restricted_s3.prefix_uri) / "data"
    Location.of(make_dataset(days=1, volume=500, advertisers=4)).copy_files(root)
    dataset = Dataset.open(root)
    restricted_s3.read_failure = 400, "ExpiredToken"
    for read in (lambda: dataset.load([0]), lambda: Dataset.open(root)):
        with pytest.raises(StorageError, match=r"cannot read s3://.*ExpiredToken") as caught:
            read()
        assert "damaged" not in str(caught.value)


def test_an_unavailable_gcs_object_is_a_storage_error(gcs):  # noqa: F811
    file = Location.of(gcs()) / "unavailable"
    file.write_json({})
    with pytest.raises(StorageError, match="cannot read gs://"):
        file.read_json()


def test_windows_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(BidrayError, match="supports Linux and macOS"):
        patched.setattr(sys, "platform", "win32")
        Location.of(r"C:\data")


def test_a_command_that_lost_its_lease_stops_writing(s3, monkeypatch):  # noqa: F811
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.2)
    out = Location.of(s3())

    def refused():
        for name in out.listing():
            (out / name).remove()  # as a command that takes over does
        try:
            (out / "file").write_bytes(b"x")
        except BidrayError as error:
            return str(error)

    with claim(out):
        assert "took over" in wait_for(refused, 60)


def test_wrong_keys_and_forbidden_prefixes_get_one_line(s3, restricted_s3, monkeypatch):  # noqa: F811
    forbidden = Location.of(restricted_s3.prefix_uri).parent / "other"
    with pytest.raises(StorageError, match=r"s3://bidray/other.*ACCESS_DENIED"), claim(forbidden):
        pass
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistaken")
    with (
        pytest.raises(BidrayError, match=r"cannot access .*SIGNATURE_DOES_NOT_MATCH") as caught,
        claim(Location.of(s3())),
    ):
        pass
    assert "mistaken" not in str(caught.value)


@given(st.text("abcXYZ+/=%", min_size=1).map("hunter2{}".format))
@pytest.mark.parametrize(
    "form",
    [
        "s3://key:{}@bucket/x?endpoint_override=127.0.0.1:9",
        "s3://bucket/x?endpoint_override=127.0.0.1:9&secret_key={}",
        "s3://bucket/x?session_token={}&endpoint_override=127.0.0.1:9",
        "made-up://box@account/x?sv=1&sig={}",
    ],
)
def test_credentials_in_a_uri_are_refused_without_being_repeated(form, secret):
    with pytest.raises(BidrayError, match="AWS_SECRET_ACCESS_KEY") as caught:
        Location.of(form.format(secret))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    ["s3://b/a:b@c?endpoint_override=h:9000", "hdfs://user@h:8020/x", "hdfs://h:8020/a@b", "s3://b/key=1", "a:b@c"],
)
def test_other_uris_pass(text):
    assert storage.refuse_credentials(text) is None
