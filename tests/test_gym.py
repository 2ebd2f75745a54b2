import copy
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

import bidray_envs.gym  # noqa: F401
from bidray_envs.bidders import Fixed, Pid
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.forecast import Forecast
from bidray_envs.gym.parallel import parallel_env
from bidray_envs.market import load_market
from bidray_envs.market.simulate import market_forecast, population
from bidray_envs.market.trial import live_outcomes, trial_seats
from bidray_envs.outcomes import Outcomes
from bidray_envs.score import score

SMALL = {"volume": 12_000, "advertisers": 16, "ticks": 12}


@pytest.fixture(params=["Replay", "Market"])
def recipe(request, small_dataset):
    return {"id": f"bidray/{request.param}-v0"} | ({"data": small_dataset} if request.param == "Replay" else SMALL)


def play(envs, decide, **options):
    """The summed rewards and the last info of one day."""
    observation, _ = envs.reset(seed=0, options=options)
    if hasattr(decide, "reset"):
        decide.reset(envs.campaigns)
        decide = decide.act
    total = 0
    for tick in range(12):
        observation, reward, terminated, truncated, info = envs.step(decide(observation))
        assert observation in envs.observation_space and (terminated == (tick == 11)).all() and not truncated.any()
        total += reward
    return total, info


@pytest.mark.filterwarnings("error")
def test_gymnasiums_checker(recipe):
    check_env(gymnasium.make(**recipe).unwrapped)


@pytest.mark.filterwarnings("error")
def test_pettingzoos_checkers():
    parallel_api_test(parallel_env(**SMALL), num_cycles=30)
    parallel_seed_test(lambda: parallel_env(**SMALL))


@pytest.mark.parametrize("imports", ["bidray, gymnasium", "gymnasium, bidray"])
def test_importing_bidray_registers_the_environments(imports):
    code = f"import {imports}; gymnasium.spec('bidray/Replay-v0'), gymnasium.spec('bidray/Market-v0')"
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


@pytest.mark.parametrize("conversions", ["expected", "observed"])
def test_replay_rewards_add_up_to_the_evaluated_score(small_dataset, conversions):
    dataset = Dataset.open(small_dataset)
    episodes = dataset.load(dataset.split("test"), curves=True)
    pacer, settings = Pid(Forecast.of([episodes]), start=2), {"budget_scale": 0.5, "conversions": conversions}
    envs = gymnasium.make_vec("bidray/Replay-v0", len(episodes), data=small_dataset, split="test", raw=True, **settings)
    total, info = play(envs, pacer, episode=range(len(episodes)), seed=4)
    wanted = Outcomes.replayed(pacer, episodes, 0.5, seed=4)
    scores = {"expected": wanted.expected_score(2), "observed": score(wanted.conversions, wanted.spend, wanted.target)}
    np.testing.assert_allclose(total, scores[conversions], rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose([info["expected_score"], info["score"]], list(scores.values()), rtol=1e-4)


def test_the_market_is_the_one_that_evaluation_uses():
    market = load_market("sparse", SMALL)
    day, seat = np.transpose(trial_seats(market, 5, [1, 2], 2))
    envs = gymnasium.make_vec("bidray/Market-v0", 4, budget_scale=2, reach=4, reward_scale=0.1, **SMALL)
    total, _ = play(envs, lambda _: np.full((4, 1), 0.5), seed=5, day=day, seat=seat)
    wanted = live_outcomes(market, 5, [1, 2], Fixed(market_forecast(market), 2), 2, 2)
    np.testing.assert_allclose(total, 0.1 * wanted.expected_score(2), rtol=1e-5)


def test_all_seats_played_by_the_population_give_the_dataset(small_dataset):
    logged, env = Dataset.open(small_dataset).load([6]), parallel_env(raw=True, **SMALL)
    bidders = population(load_market("sparse", SMALL), 0, [6])
    bidders.reset(logged.campaigns)
    observations, _ = env.reset(options={"seed": 0, "day": 6})
    while env.agents:
        multipliers = bidders.act(np.array(list(observations.values()), float))
        observations, _, _, _, infos = env.step(dict(zip(env.agents, multipliers, strict=True)))
    np.testing.assert_allclose([info["spend"] for info in infos.values()], logged.spend.sum(1), rtol=1e-3)


def test_a_vector_env_is_its_single_envs_side_by_side(recipe):
    envs, single = gymnasium.make_vec(num_envs=3, **recipe), gymnasium.make(**recipe)
    assert isinstance(envs, type(single.unwrapped.batch))
    actions = np.random.default_rng(0).uniform(-1, 1, (12, 3, 1)).astype(np.float32)
    first, info = envs.reset(seed=1, options={"seed": 9})
    steps = [envs.step(action) for action in actions]
    for row in range(3):
        options = {"seed": 9} | {name: info[name][row] for name in envs.options if name in info}
        np.testing.assert_array_equal(single.reset(options=options)[0], first[row])
        for action, step in zip(actions, steps, strict=True):
            for found, wanted in zip(single.step(action[row])[:4], step, strict=False):
                np.testing.assert_allclose(found, wanted[row], rtol=1e-6)
    observation, reward, terminated, _, _ = envs.step(actions[0])
    assert (observation[:, 0] == 1).all() and not reward.any() and not terminated.any()
    assert not np.array_equal(observation, first)


def test_scaled_observations_are_near_one(recipe):
    envs, seen = gymnasium.make_vec(num_envs=32, **recipe), []
    play(envs, lambda observation: seen.append(observation) or np.full(32, 0.2))
    sizes = np.abs(seen).mean((0, 1))
    assert sizes.min() > 0.01 and sizes.max() < 5


def test_mistakes_are_refused(recipe):
    env = gymnasium.make(**recipe).unwrapped
    with pytest.raises(BidrayError, match="call reset"):
        env.step(np.zeros(1))
    with pytest.raises(BidrayError, match="did you mean 'seed'"):
        env.reset(options={"sead": 1})
    with pytest.raises(BidrayError, match="whole number"):
        env.reset(options={env.batch.options[0]: -1})
    env.reset()
    for action in ([np.nan], [0, 0]):
        with pytest.raises(BidrayError, match="takes a number"):
            env.step(action)
    with pytest.raises(BidrayError, match="unknown setting"):
        gymnasium.make(**recipe, reech=2)


def test_render_mode_may_only_be_none(recipe):
    assert gymnasium.make(**recipe, render_mode=None).render_mode is None
    assert gymnasium.make_vec(**recipe, render_mode=None).render_mode is parallel_env(render_mode=None).render_mode
    # Stable-Baselines3 tries again without a render mode after a TypeError.
    with pytest.raises(TypeError, match="render_mode must be None"), pytest.warns(UserWarning):
        gymnasium.make(**recipe, render_mode="rgb_array")


def test_the_spec_is_json_and_its_step_limit_never_truncates(recipe):
    spec = gymnasium.envs.registration.EnvSpec.from_json(gymnasium.make(**recipe).spec.to_json())
    env = gymnasium.make(spec)
    env.reset()
    flags = [env.step(np.zeros(1, np.float32))[2:4] for _ in range(12)]
    assert spec.max_episode_steps == 13 and flags == [(False, False)] * 11 + [(True, False)]
    play(gymnasium.make_vec(spec, 2), lambda _: np.zeros(2))
    with pytest.raises(BidrayError, match="max_episode_steps=5 is below"):
        gymnasium.make_vec(**recipe, max_episode_steps=5)


def test_every_info_has_the_same_keys_and_leaves_episode_to_wrappers(recipe):
    env = gymnasium.make(**recipe)
    infos, total = [env.reset(seed=0, options={"minari_autoseed": False})[1]], 0
    for _ in range(12):
        _, reward, _, _, info = env.step(np.zeros(1, np.float32))
        infos.append(info)
        assert info["expected_score"] == pytest.approx(total := total + reward)
    assert len({tuple((key, type(value)) for key, value in info.items()) for info in infos}) == 1
    assert infos[0]["spend"] == 0 < infos[-1]["spend"] and "episode" not in infos[0]
    envs = gymnasium.make_vec(**recipe)
    play(envs, lambda _: np.zeros(1))
    assert "episode" not in envs.step(np.zeros(1))[4]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_running_environment_continues_identically(recipe, duplicate):
    env, action = duplicate(gymnasium.make(**recipe)), np.full(1, 0.3, np.float32)
    env.reset(seed=1)
    env.step(action)
    results = []
    for instance in (duplicate(env), env):
        results.append([*(instance.step(action) for _ in range(11)), instance.reset()])
    np.testing.assert_equal(*results)


def test_a_running_parallel_environment_can_be_copied():
    env = parallel_env(**SMALL)
    env.reset(seed=0)
    actions = dict.fromkeys(env.agents, np.zeros(1))
    np.testing.assert_equal(pickle.loads(pickle.dumps(env)).step(actions), env.step(actions))


def test_a_pickled_replay_environment_holds_no_episodes(small_dataset):
    env = gymnasium.make("bidray/Replay-v0", data=small_dataset)
    env.reset()
    assert len(pickle.dumps(env)) < env.unwrapped.batch.episodes.curves.table.nbytes / 20


def test_subprocess_environments_equal_in_process_ones(small_dataset):
    options = {"id": "bidray/Replay-v0", "num_envs": 1, "data": small_dataset}
    remote = gymnasium.make_vec(**options, vectorization_mode="async", vector_kwargs={"context": "forkserver"})
    local = gymnasium.make_vec(**options, vectorization_mode="sync")
    try:
        np.testing.assert_equal(remote.reset(seed=2), local.reset(seed=2))
        np.testing.assert_equal(remote.step(np.zeros((1, 1))), local.step(np.zeros((1, 1))))
    finally:
        remote.close()


def test_replay_rejects_a_dataset_that_it_would_misprice(make_dataset):
    with pytest.raises(BidrayError, match=r"cannot be replayed: .*pricing=first-price"):
        gymnasium.make("bidray/Replay-v0", data=make_dataset(days=1, curves=False, pricing="first-price", **SMALL))


def test_replay_needs_curves(make_dataset):
    with pytest.raises(BidrayError, match="no response curves"):
        gymnasium.make("bidray/Replay-v0", data=make_dataset(days=1, curves=False, **SMALL))
