"""RLlib's own PPO on `bidray/Replay-v0`, against bidding the target, on the test days.

python examples/ppo.py DATASET
"""

import sys

import gymnasium
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig

from bidray import cluster
from bidray_envs.dataset import Dataset

ITERATIONS = 80


def train(data):
    config = (
        PPOConfig()
        .environment("bidray/Replay-v0", env_config={"data": data, "reward_scale": 0.03})
        .env_runners(num_env_runners=0, num_envs_per_env_runner=64, gym_env_vectorize_mode="vector_entry_point")
        .training(train_batch_size_per_learner=64 * 48, minibatch_size=256, num_epochs=4, lr=1e-3)
        .training(gamma=1.0, lambda_=0.9)
        .rl_module(model_config={"fcnet_hiddens": [64, 64]})
        .debugging(seed=0)
    )
    with cluster.connect():
        algorithm = config.build_algo()
        for iteration in range(ITERATIONS):
            print(iteration, algorithm.train()["env_runners"].get("episode_return_mean"), file=sys.stderr)
        module = algorithm.get_module()
        algorithm.stop()
    # The first output is the mean of the action's distribution.
    return lambda observation: module.forward_inference({"obs": torch.tensor(observation)})["action_dist_inputs"][:, 0]


def scores_by_day(agent, data):
    dataset = Dataset.open(data)
    count = dataset.count(dataset.split("test"))
    envs = gymnasium.make_vec("bidray/Replay-v0", count, data=data, split="test")
    observation, first = envs.reset(options={"episode": range(count), "seed": 0})
    while envs.ticks_left:
        observation, _, _, _, info = envs.step(agent(observation))
    return np.array([info["expected_score"][first["day"] == day].mean() for day in np.unique(first["day"])])


if __name__ == "__main__":
    ppo = scores_by_day(train(sys.argv[1]), sys.argv[1])
    fixed = scores_by_day(lambda observation: np.zeros(len(observation)), sys.argv[1])
    margin = 1.96 * (ppo - fixed).std(ddof=1) / len(ppo) ** 0.5
    print(f"Expected score on {len(ppo)} test days: PPO {ppo.mean():.2f}, fixed:1 {fixed.mean():.2f}")
    print(f"Difference {(ppo - fixed).mean():.2f} +- {margin:.2f} (95%)")
