import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest

import bidray
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from processes import PART, SMALL, Gate, all_ended, on_private_disk, psutil, running, shell, undisturbed, wait_for


def parts(out):
    return {file.name: file.stat().st_mtime_ns for file in (out / "parts").glob("*.json")}


def test_embedded_ray_is_private_and_ends_with_ctrl_c(tmp_path, cli):
    gate, out = Gate(tmp_path / "gate"), tmp_path / "out"
    words = "simulate", "--days", 4 * PART, "--seat", gate.policy, "--workers", 1, *SMALL
    with running(*words, "--out", out) as command:
        (actor,) = gate.held(1, command)
        family = psutil.Process(command.pid).children(recursive=True)
        assert actor in family
        assert "libtorch" not in "".join(area.path for area in actor.memory_maps())
        assert not any(re.search(r"dashboard\.py|ray-dashboard", "".join(p.cmdline()[:3])) for p in family)
        sockets = [found for process in (psutil.Process(command.pid), *family) for found in process.net_connections()]
        assert {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end} == {"127.0.0.1"}

        (gcs,) = (process for process in family if process.name() == "gcs_server")
        port = next(found.laddr.port for found in gcs.net_connections() if found.status == "LISTEN")
        stranger = {**os.environ, "RAY_AUTH_TOKEN": "not-the-token"}
        refused = cli(*words, "--out", tmp_path / "other", "--address", f"127.0.0.1:{port}", status=2, env=stranger)
        assert "refused the token" in refused.stderr
        assert "another command is writing" in cli(*words, "--out", out, "--resume", status=2).stderr

        os.killpg(command.pid, signal.SIGINT)
        assert command.wait(60) == 130
        assert "Traceback" not in command.stderr.read()
    wait_for(lambda: all_ended(family), 30)
    assert len(parts(out)) == 1
    with pytest.raises(BidrayError, match=r"unfinished.*--resume"):
        Dataset.open(out)


def test_sigterm_stops_ray_and_exits_with_143(tmp_path):
    gate = Gate(tmp_path / "gate")
    arguments = "simulate", "--days", 4 * PART, "--seat", gate.policy, "--workers", 1, "--out", tmp_path / "out"
    with running(*arguments, *SMALL) as command:
        gate.held(1, command)
        descendants = psutil.Process(command.pid).children(recursive=True)
        command.terminate()
        assert command.wait(60) == 143
        assert not re.search("Traceback|SIGTERM", command.stderr.read())
    wait_for(lambda: all_ended(descendants), 30)
    assert len(parts(tmp_path / "out")) == 1


def test_killed_workers_and_drivers_change_nothing(tmp_path, cli):
    gate, out = Gate(tmp_path / "gate"), tmp_path / "out"
    days = 8 * PART + 2
    words = "simulate", "--days", days, "--seat", gate.policy, "--out", out, "--json", *SMALL
    with running(*words, "--workers", 2) as command:
        gate.held(2, command)[0].kill()
        gate.held(3, command)  # its replacement has finished a part
        family = psutil.Process(command.pid).children(recursive=True)
        (raylet,) = (process for process in family if process.name() == "raylet")
        ray_directory = Path(re.search(r"/tmp/bidray-[^/]+", " ".join(raylet.cmdline()))[0])
        assert ray_directory.is_dir()
        command.kill()
    wait_for(lambda: all_ended(family), 30)  # by themselves, Ray's agents would take 60 s
    assert not ray_directory.exists()
    gate.open()
    assert len(parts(out)) == 3
    files = [out / "curves" / name.replace(".json", ".parquet") for name in sorted(parts(out))]
    files[0].write_bytes(b"")  # as a machine that crashed may leave it
    written = [file.stat().st_mtime_ns for file in files[1:]]

    same = {"days": days, "seats": [gate.policy], "out": out, "volume": 2000, "advertisers": 8, "ticks": 12}
    with pytest.raises(BidrayError, match="already exists; add --resume"):
        bidray.simulate(**same)
    for key, value in {"seed": 1, "days": 40, "volume": 3000, "curves": False, "seats": []}.items():
        with pytest.raises(BidrayError, match=f"was started with {key}="):
            bidray.simulate(**same | {key: value}, resume=True)

    summary = cli(*words, "--workers", 1, "--resume")
    assert summary["fingerprint"] == undisturbed(tmp_path / "plain", days, [gate.policy])
    assert written == [file.stat().st_mtime_ns for file in files[1:]]
    assert bidray.simulate(**same, resume=True) == summary
    assert not list(out.rglob("*.tmp"))


def test_a_few_seconds_of_work_start_no_ray(tmp_path, monkeypatch):
    monkeypatch.setattr("bidray.cluster.connect", None)
    small = {"volume": 2000, "advertisers": 8, "ticks": 12}
    summary = bidray.simulate(days=2 * PART, out=tmp_path / "out", **small)
    assert summary["fingerprint"] == undisturbed(tmp_path / "plain", 2 * PART)
    assert bidray.evaluate("pid", tmp_path / "out", protocol="market")["results"][0]["episodes"] == 8


def test_a_full_disk_is_named_and_resume_completes(tmp_path):
    disk, saved = tmp_path / "disk", tmp_path / "saved"
    expected = undisturbed(tmp_path / "plain", 6 * PART)
    half = sum(file.stat().st_size for file in (tmp_path / "plain").rglob("*")) // 2
    words = "simulate", "--days", 6 * PART, "--json", *SMALL
    done = on_private_disk(disk, half, f"{shell(*words, '--out', disk / 'out')}; echo $?; cp -r {disk}/out {saved}")
    assert done.stdout == "2\n"
    assert re.fullmatch(r"error: the disk is full: .*--resume.*\n", done.stderr)
    assert 0 < len(parts(saved)) < 6

    trace = tmp_path / "trace"
    watch = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", trace, "-e", "connect,bind,sendto"] * bool(
        shutil.which("strace")
    )
    with running(*words, "--out", saved, "--resume", "--workers", 2, before=watch) as command:
        assert json.loads(command.communicate()[0])["fingerprint"] == expected
    if watch:  # every address that any process of the command bound, or reached for
        addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', trace.read_text())
        assert "127.0.0.1" in addresses
        assert set(addresses) <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"days": 0}, "--days must be between 1 and 100,000"),
        ({"days": 100_001}, "--days must be between"),
        ({"seed": -1}, "the seed must be"),
        ({"workers": 0}, "--workers"),
        ({"impressions": 20_000}, "`volume`"),
        ({"volum": 3}, "did you mean 'volume'"),
        ({"market": "spars"}, "neither a market file nor a preset"),
        ({"address": "127.0.0.1:9"}, "no Ray cluster answers"),
        ({"address": "nonsense"}, "HOST:PORT"),
        ({"address": "http://127.0.0.1:9"}, "bidray submit"),
    ],
)
def test_mistakes_are_refused_and_leave_the_folder_free(tmp_path, options, message):
    with pytest.raises(BidrayError, match=message):
        bidray.simulate(**{"days": 1, "out": tmp_path} | options)
    assert {file.name for file in tmp_path.iterdir()} <= {".lock"}


def test_an_option_is_not_a_setting(tmp_path, cli):
    assert "`volume`" in cli("simulate", "--days", 1, "--out", tmp_path, "impressions=9", status=2).stderr
