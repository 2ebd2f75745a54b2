import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bidray
from bidray import cli
from bidray_algos.policy import Policy

STORED = Path(__file__).parent / "stored" / "v1"


def test_inspect_imports_neither_torch_nor_ray():
    code = "import sys, bidray; print([bidray.inspect(path)['kind'] for path in sys.argv[1:]], *sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, STORED / "run", STORED / "gave"], capture_output=True, text=True)
    assert done.stdout.startswith("['run', 'policy']") and not {"torch", "ray", "numba"} & set(done.stdout.split())


def test_a_policy_is_summarised_unless_damaged(tmp_path):
    folder = shutil.copytree(STORED / "run" / "policy", tmp_path / "policy")
    summary, policy = bidray.inspect(folder), Policy.load(folder)
    assert (summary["actor"], summary["ticks"]) == ("mlp", policy.scaler.ticks)
    assert summary["weights"] == sum(tensor.numel() for tensor in policy.actor.parameters())
    (folder / "policy.safetensors").write_bytes(b"junk")
    with pytest.raises(bidray.BidrayError, match="is damaged"):
        bidray.inspect(folder)


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.iterdir() if path.is_dir()))
def test_every_stored_directory_is_printed(name, capfd):
    cli.app(["inspect", str(STORED / name)], standalone_mode=False)
    assert len(capfd.readouterr().out.splitlines()) > 1
