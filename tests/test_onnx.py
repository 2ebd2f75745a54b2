import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import bidray
from bidray import BidrayError
from bidray_algos.onnx_export import to_onnx
from bidray_envs.dataset import Dataset
from bidray_envs.features import COLUMN, FEATURES
from policies_for_serving import trained

# What a server would do, in a process of its own.
SERVER = """
import json, sys
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
guide = json.loads(session.get_modelmeta().custom_metadata_map["bidray"])

def day(observations):
    n = len(observations[0])
    memory = {m["name"]: np.array([m["start"]] * n, m["dtype"]).reshape(n, *m["shape"]) for m in guide["memory"]}
    for observation in np.float32(observations):
        multiplier, fallback, *kept = session.run(None, {"observation": observation, **memory})
        memory = dict(zip(memory, kept))
        yield multiplier.tolist(), fallback.tolist()

worked = list(day([[step["features"]] for step in guide["episode"]]))
print(json.dumps({"guide": guide, "given": list(day(json.load(sys.stdin))), "worked": worked}))
assert not {"torch", "ray", "bidray"} & set(sys.modules)
"""


@pytest.mark.parametrize(
    "algorithm, out, limits",
    [("iql", "model.onnx", {"max_step": 1.01}), ("gave", "folder", {"smoothing": 0.4, "window": 3})],
)
def test_onnx_runtime_alone_decides_like_load_policy(small_dataset, tmp_path, algorithm, out, limits):
    path = trained(algorithm, small_dataset, conversions="expected")
    files = [Path(file["path"]) for file in bidray.export(path, "onnx", tmp_path / out, limits)["files"]]
    episodes, policy = Dataset.open(small_dataset).load([18, 19]), bidray.load_policy(path, **limits)
    observations = episodes.observations().swapaxes(0, 1)
    observations[2, 0, COLUMN["price"]], observations[0, 1, COLUMN["spend"]] = np.nan, -1
    observations[:, 2, COLUMN["target"]] = 0
    command = [sys.executable, "-c", SERVER, files[0]]
    answer = json.loads(subprocess.check_output(command, input=json.dumps(observations.tolist()), text=True))

    multipliers, fallbacks = np.swapaxes(answer["given"], 0, 1)
    policy.reset(episodes.campaigns)
    np.testing.assert_allclose(multipliers, [policy.act(each) for each in observations], rtol=1e-5)
    assert np.argwhere(fallbacks).tolist() == [[0, 1], [2, 0]]

    guide = answer["guide"]
    assert [feature["name"] for feature in guide["features"]] == list(FEATURES) and len(guide["episode"]) == 12
    day = policy.start(*(guide["episode"][0]["features"][COLUMN[name]] for name in ("budget", "target")))
    for step, (multiplier, _) in zip(guide["episode"], answer["worked"], strict=True):
        decided = day.decide(step["mean_value"], step["impressions"]).multiplier
        assert [decided, *multiplier] == pytest.approx([step["multiplier"]] * 2, rel=1e-5)
        assert day.observation[0] == pytest.approx(step["features"], rel=1e-5)
        day.record(**{name: step[name] for name in ("spend", "expected", "wins", "mean_price", "conversions")})
    assert [json.loads(file.read_text()) for file in files[1:]] == [guide] * (out == "folder")
    assert b"bidray_algos" not in files[0].read_bytes()
    with pytest.raises(BidrayError, match="already exists"):
        bidray.export(path, "onnx", tmp_path / out)


def test_an_actor_that_cannot_be_exported_says_so(small_dataset):
    policy = bidray.load_policy(trained("iql", small_dataset))
    policy.network.actor.step = lambda features, _, memory: (
        torch.zeros(len(features)) + features.numpy().mean(),
        memory,
    )
    with pytest.raises(BidrayError, match=r"^this mlp policy cannot be exported to ONNX \(.*\); serve it with"):
        to_onnx(policy)


def test_the_wrong_kind_of_input_is_refused(small_dataset, tmp_path):
    with pytest.raises(BidrayError, match="no policy at"):
        bidray.export(small_dataset, "onnx", tmp_path / "out")
    with pytest.raises(BidrayError, match="takes no settings"):
        bidray.export(small_dataset, "auctionnet", tmp_path / "out", {"max_step": 2})
    assert not (tmp_path / "out").exists()
