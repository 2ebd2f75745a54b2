"""What serving's limits cost in score, and how closely each algorithm's ONNX file follows the served policy.

python benchmarks/serving.py DATASET [limits] [onnx] [ALGO...]
"""

import json
import sys
import time

import numpy as np
import onnxruntime
from rates import held_out, trained

from bidray import BidrayError
from bidray_algos.onnx_export import METADATA_KEY, to_onnx
from bidray_algos.policy import Policy
from bidray_algos.serving import Limits, ServedPolicy
from bidray_envs.outcomes import Outcomes
from bidray_envs.score import DEFAULT_EXPONENT

UPDATES = {"iql": 1_000, "gave": 500}  # others get just enough to leave their initial weights


def policy_of(algorithm: str, data: str) -> Policy:
    return trained(algorithm, data, UPDATES.get(algorithm, 10))[0]


def limits(data: str, algorithms: list[str]) -> None:
    for algorithm in algorithms:
        for given in ({"max_step": None}, {}, {"max_step": 1.1}, {"smoothing": 0.5}):
            outcomes = Outcomes.replayed(ServedPolicy(policy_of(algorithm, data), Limits(**given)), held_out(data))
            print(f"{algorithm}, {given}: expected score {outcomes.expected_score(DEFAULT_EXPONENT).mean():.3f}")


def onnx(data: str, algorithms: list[str]) -> None:
    episodes, options = held_out(data)[:48], onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for algorithm in algorithms:
        policy = ServedPolicy(policy_of(algorithm, data), Limits())
        try:
            session = onnxruntime.InferenceSession(to_onnx(policy)[0], options)
        except BidrayError as error:
            print(f"{algorithm}: {error}")
            continue
        policy.reset(episodes.campaigns)
        observations = episodes.observations().swapaxes(0, 1).copy()
        wanted = np.array([policy.act(observation) for observation in observations])
        gaps = np.abs(onnx_day(session, observations) - wanted)
        started = time.process_time()
        onnx_day(session, observations[:, :1])
        each = 1e3 * (time.process_time() - started) / episodes.ticks
        relative = (gaps / np.where(wanted > 0, wanted, 1)).max()
        print(f"{algorithm}: differs by {relative:.1e} relative, {gaps.max():.1e} absolute; {each:.2f} ms a decision")


def onnx_day(session: onnxruntime.InferenceSession, observations: np.ndarray) -> np.ndarray:
    entries = json.loads(session.get_modelmeta().custom_metadata_map[METADATA_KEY])["memory"]
    count, served = observations.shape[1], []
    memory = {m["name"]: np.array([m["start"]] * count, m["dtype"]).reshape(count, *m["shape"]) for m in entries}
    for observation in observations:
        multiplier, _, *kept = session.run(None, {"observation": observation, **memory})
        memory = dict(zip(memory, kept, strict=True))
        served.append(multiplier)
    return np.array(served)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (limits, onnx)}
    for part in [word for word in sys.argv[2:] if word in parts] or parts:
        parts[part](sys.argv[1], [word for word in sys.argv[2:] if word not in parts] or list(UPDATES))
