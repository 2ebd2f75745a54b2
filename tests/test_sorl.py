"""SORL's exploring policy and its loop. One test uses simulator actors; the others simulate in this process."""

import numpy as np
import pytest
import torch

import bidray
from bidray import runs
from bidray.leaderboards import Entry
from bidray.sorl import SorlTrainer
from bidray.trainer import Trainer, trainer_type
from bidray_algos.explorer import Explorer, uniform
from bidray_algos.ledger import Outlook, book, observed_with
from bidray_algos.model import Source
from bidray_algos.policy import Policy
from bidray_algos.scaler import Scaler
from bidray_algos.sorl import Sorl, SorlSettings
from bidray_algos.update import build_model
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.features import COLUMN, FEATURES, Campaigns, History, Tick
from bidray_envs.market import Market
from bidray_envs.market.exploring import explore_days
from bidray_envs.market.trial import live_outcomes
from bidray_envs.outcomes import Outcomes
from bidray_envs.seen import compute_signatures, match_days
from known_optimum import make_problem

SMALL = {"hidden": [16], "batch_size": 64}
LOOP = SMALL | {"updates": 20, "rounds": 2, "days": 4, "control_days": 2, "explorers": 4, "max_cost": 1}
LOOP |= {"validation_seats": 2}


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(SorlTrainer, "_spread", lambda _, play, blocks: ((days, play(days)) for days in blocks))


@pytest.fixture(scope="module")
def safe(small_dataset, tmp_path_factory):
    return bidray.train("vcql", small_dataset, tmp_path_factory.mktemp("safe"), updates=60, validations=1, **SMALL)[
        "path"
    ]


@pytest.fixture(scope="module")
def run(small_dataset, safe, tmp_path_factory):
    return bidray.train("sorl", small_dataset, tmp_path_factory.mktemp("sorl"), start=safe, **LOOP)


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    return make_problem(tmp_path_factory.mktemp("problem"))


def learner(problem, **changes):
    settings = SorlSettings.parse(SMALL | {"logs": problem.path} | changes)
    data = Sorl.open_data(settings, Source(problem.path))
    return build_model(Sorl, settings, data.facts(), 0), data


def traffic(count, seed=0):
    rng, observation = np.random.default_rng(seed), torch.zeros(count, len(FEATURES))
    observation[:, COLUMN["value_now"]] = torch.tensor(rng.uniform(2e-4, 8e-4, count))
    observation[:, COLUMN["impressions_now"]] = 10_000
    return observation


def explorer_with(slope, window=8):
    """The safe action is about 0, and Q rises by `slope` with the action."""
    safe = {"inputs": 1, "hidden": [2], "span": [-1, 1], "temperature": 1e3, "bumps": 0}
    actor = Explorer(safe, band=0.3, spread=0.1, temperature=0.02, window=window, ticks=8, seed=0).requires_grad_(False)
    table = actor.safe.table
    table.net[-1].weight.zero_()
    table.net[-1].bias.copy_(torch.tensor([slope / table.basis[0, -1], 0]))
    return actor


def a_day_of(actor, count):
    memory, actions = actor.start(count), []
    for tick in range(8):
        observation = traffic(count, tick)
        observation[:, COLUMN["time_left"]] = 1 - tick / 8
        action, memory = actor.step(torch.zeros(count, 1), observation, memory)
        actions.append(action)
    return torch.stack(actions, 1)


def test_draws_are_uniform_and_independent():
    observation = traffic(20_000)
    first, second = uniform(observation, 0), uniform(observation, 1)
    assert np.histogram(first, 10, (0, 1))[0] == pytest.approx([2_000] * 10, rel=0.08)
    assert np.abs(np.corrcoef([first, second, observation[:, COLUMN["value_now"]]]) - np.eye(3)).max() < 0.03


@pytest.mark.parametrize("slope", [0.0, 0.1])
def test_exploring_is_a_normal_distribution_that_q_shifts(slope):
    actions = a_day_of(explorer_with(slope), 2_000)
    assert actions.abs().max() <= 0.3001
    assert actions.mean().item() == pytest.approx(slope / 0.02 * 0.1**2, abs=0.004)
    assert actions.std().item() == pytest.approx(0.1, abs=0.004)


def test_outside_its_window_the_explorer_is_the_safe_policy():
    explored = a_day_of(explorer_with(slope=10.0, window=3), 2_000) > 0.1
    assert (explored.sum(1) == 3).all()
    assert ((explored & ~explored.roll(1, 1)).sum(1) == 1).all()
    assert explored.float().mean(0).tolist() == pytest.approx([3 / 8] * 8, abs=0.04)


def test_a_ledger_gets_the_part_of_a_tick_that_it_can_pay_for():
    logged = [[0.5, 0.5, 0.4], [0.5, 0.5, 0.4], [0.2, 0.8, 0.9]]  # the last one's budget cut the tick short
    others = [[0.6, 0.3, 0.4], [0.1, 0.5, 0.4], [0.3, 0.8, 0.9]]
    after = book(torch.tensor([logged, others]), torch.full((3,), 0.2), torch.full((3,), 0.3), torch.tensor([0, 0, 1]))
    assert after[0].numpy() == pytest.approx(np.array([[0.3, 0.7, 0.7], [0.3, 0.7, 0.7], [0, 1, 1.2]]), abs=1e-6)
    assert after[1].numpy() == pytest.approx(np.array([[0.4, 0.5, 0.7], [0, 0.6, 0.55], [0, 1.1, 1.35]]), abs=1e-6)


def test_a_shifted_ledger_is_observed_like_a_real_one():
    def observed(budget, spend, won):
        one = np.ones(2)
        history = History(Campaigns(budget * one, np.array([10.0, 0]), one, 4))
        history.record(Tick(100 * one, one, one, one, one, one, spend * one, won * one, won * one))
        return torch.tensor(history.observe(one, one))

    found = observed_with(observed(200, 50, 4), torch.tensor([[0.2, -0.05, 0.1]] * 2), torch.tensor(10.0))
    names = "budget", "budget_left", "spend", "conversions", "expected", "slack", "target", "time_left"
    columns = [COLUMN[name] for name in names]
    torch.testing.assert_close(found[:, columns], observed(230, 40, 6)[:, columns])


def test_the_outlook_is_the_score_at_the_end_and_ignores_the_last_bid():
    scaler = Scaler(4, False)
    outlook, features = Outlook(scaler, 8, 2.0), torch.randn(4, scaler.size, generator=torch.Generator().manual_seed(0))
    ledgers = torch.tensor([[[0.2, 0.8, 0.4], [0.0, 1.0, 0.5], [0.0, 1.0, 0.5], [0.5, 0.5, 0.5]]])
    rest = torch.tensor([4, 2, 2, 2]), torch.tensor([1.0, 1, 0, 1]), ledgers
    found = outlook(features, features, *rest)[0].tolist()
    assert found[:3] == pytest.approx([0.4 / 4, 0.5 / 4, 0.5])
    for name, matters in (("last_multiplier", False), ("value_level", True)):
        moved = features + torch.eye(scaler.size)[scaler.names.index(name)]
        assert (outlook(moved, features, *rest)[0, 3].item() != found[3]) == matters


@pytest.mark.parametrize("conversions", ["expected", "observed"])
def test_booking_a_logged_tick_gives_the_next_ledger(problem, conversions):
    data = learner(problem, conversions=conversions)[1]
    logs = {name: torch.tensor(column) for name, column in data.explored.items()}
    after = book(logs["ledger"][None], logs["paid"], logs["gained"], logs["ran_out"])[0]
    assert logs["ran_out"].any()
    torch.testing.assert_close(after[:, :-1], logs["ledger"][:, 1:], rtol=0, atol=1e-5)
    batch = data.explored_ticks(64, np.random.default_rng(0))
    time_left = data.scaler.names.index("time_left")
    for name, inside in (("last_features", batch["tick"] > 0), ("next_features", batch["tick"] < data.ticks - 1)):
        step = (batch["features"] - batch[name])[:, time_left] / data.scaler.scale[time_left] * data.ticks
        assert step.tolist() == pytest.approx((inside * (1 if name == "next_features" else -1)).tolist(), abs=1e-4)


def test_each_loss_trains_only_its_own_networks(problem):
    model, data = learner(problem)
    batch = model.sample(data, np.random.default_rng(0))
    reached = {}
    for loss in model(batch):
        model.zero_grad()
        model(batch)[loss].backward()
        reached[loss] = {key.partition(".")[0] for key, weight in model.named_parameters() if weight.grad is not None}
    own = {"conservative": {"actor"}, "anchor": {"actor"}, "outlook": {"outlook"}, "critic": {"critic"}}
    assert reached == own | {"q": {"actor", "critic"}, "noise": {"critic"}}


def test_a_subclass_gets_the_loop_too(tmp_path):
    (tmp_path / "mine.py").write_text("from bidray_algos.sorl import Sorl\n\nclass Mine(Sorl): ...\n")
    for name, trainer in ((f"{tmp_path}/mine.py:Mine", SorlTrainer), ("vcql", Trainer)):
        assert trainer_type({"algorithm": name}) is trainer
        assert Entry(name, name, {}).explores == (trainer is SorlTrainer)


def test_rounds_add_fresh_days_and_the_best_is_kept(run, small_dataset):
    history, data, logs = run["history"], Dataset.open(small_dataset), Dataset.open(f"{run['path']}/data")
    assert (run["status"], run["updates"], [entry["round"] for entry in history]) == ("finished", 20, [0, 1, 2])
    assert (logs.days, logs.count(logs.days)) == (list(range(8)), 8 * 4)
    assert not any(match_days(compute_signatures(logs, logs.days), compute_signatures(data, data.days)))
    market, days = Market.parse(data.manifest.settings), data.split("validation")
    live = live_outcomes(market, data.manifest.seed, days, Policy.load(run["path"]), 2).expected_score(2).mean()
    assert live == pytest.approx(max(entry["validation/live_score"] for entry in history))


def test_the_cost_compares_the_logged_days_with_the_safe_policy_on_them(run, safe):
    logs = Dataset.open(f"{run['path']}/data")
    control = explore_days(Market.parse(logs.manifest.settings), logs.manifest.seed, Policy.load(safe), 4, [0, 1])
    explored = logs.load([0, 1])
    assert np.array_equal(explored.advertiser, control.advertiser)
    assert 0 < np.abs(np.log(explored.action[:, 0] / control.action[:, 0])).max() <= 0.3001
    scores = [Outcomes.logged(episodes).expected_score(2).sum() for episodes in (explored, control)]
    assert run["history"][1]["exploring/cost"] == pytest.approx(1 - scores[0] / scores[1], abs=1e-6)


def test_a_round_is_anchored_to_the_safe_policys_q(run, safe):
    retrained, before = runs.load_model(f"{run['path']}/rounds/1"), runs.load_model(safe).actor.state_dict()
    torch.testing.assert_close(retrained.old.state_dict(), before, rtol=0, atol=0)
    assert not retrained.actor.table.net[0].weight.equal(before["table.net.0.weight"])


def test_an_interrupted_run_ends_like_one_on_actors(run, small_dataset, safe, tmp_path, in_process, monkeypatch):
    conclude = SorlTrainer._end_round

    def interrupted(trainer, number, *rest):
        if number == 2:
            raise KeyboardInterrupt
        conclude(trainer, number, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SorlTrainer, "_end_round", interrupted)
        bidray.train("sorl", small_dataset, tmp_path, start=safe, **LOOP)
    assert runs.run_summary(tmp_path)["updates"] == 10
    resumed = bidray.train("sorl", small_dataset, tmp_path, start=safe, resume=True, **LOOP)
    assert (resumed["fingerprint"], resumed["best"]) == (run["fingerprint"], run["best"])
    assert Dataset.open(tmp_path / "data").fingerprint() == Dataset.open(f"{run['path']}/data").fingerprint()


def test_a_worse_round_is_not_adopted(small_dataset, safe, tmp_path, in_process, monkeypatch):
    scores = iter([2.0, 3.0, 2.5, 1.0])
    monkeypatch.setattr(Sorl, "validate", lambda *_: {"live_score": next(scores)})
    train, starts = SorlTrainer._train, []
    monkeypatch.setattr(SorlTrainer, "_train", lambda *given: starts.append(given[-1]) or train(*given))
    result = bidray.train("sorl", small_dataset, tmp_path, start=safe, **LOOP | {"rounds": 3})
    assert [entry["adopted"] for entry in result["history"]] == [True, True, False, False]
    adopted = Policy.load(tmp_path / "rounds" / "1").actor.state_dict()
    explorer, last = Policy.load(tmp_path / "explorer").actor, runs.load_model(tmp_path / "rounds" / "3")
    for actor in (Policy.load(tmp_path).actor, explorer.safe, last.old):
        torch.testing.assert_close(actor.state_dict(), adopted, rtol=0, atol=0)
    rejected = Policy.load(tmp_path / "rounds" / "2").actor  # learning goes on from it all the same
    torch.testing.assert_close(starts[2].actor.state_dict(), rejected.state_dict(), rtol=0, atol=0)


def test_a_costly_band_is_narrowed(small_dataset, safe, tmp_path, in_process):
    wild = {"rounds": 1, "band": 4, "spread": 10, "explore_temperature": 1e6, "window": 1, "max_cost": 0.05}
    entry = bidray.train("sorl", small_dataset, tmp_path, start=safe, **LOOP | wild)["history"][1]
    assert entry["exploring/band"] < 4 and entry["exploring/cost"] <= 0.05


def test_real_traffic_gets_an_explorer_and_learns_from_its_logs(problem, tmp_path):
    data, logs = problem, make_problem(tmp_path / "logs", targets=False)
    with pytest.raises(BidrayError, match="no market to explore in"):
        bidray.train("sorl", data.path, tmp_path / "refused")
    first = bidray.train("sorl", data.path, tmp_path / "first", rounds=0, start_updates=10, **SMALL)
    offsets = np.log(
        data.decisions(Policy.load(f"{first['path']}/explorer")) / data.decisions(Policy.load(first["path"]))
    )
    assert 0 < np.abs(offsets).max() <= 0.3001
    second = bidray.train(
        "sorl", data.path, tmp_path / "second", start=first["path"], logs=logs.path, updates=5, **SMALL
    )
    assert (second["objective"], second["status"], len(second["history"])) == ("share_of_optimum", "finished", 2)
    assert second["facts"]["logs"] == [Dataset.open(logs.path).fingerprint(range(16))]  # less the held-out days


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden": [8]}, r"hidden=\[16\]; give sorl the same"),
        ({"train_days": "0-5"}, "trained on other days"),
        ({"logs": "anywhere"}, "logs make one round"),
        ({"discount": 0.9}, "leave out discount"),
        ({"market": "sparse"}, "the market has 48 ticks"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(small_dataset, safe, tmp_path, changes, message):
    with pytest.raises(BidrayError, match=message):
        bidray.train("sorl", small_dataset, tmp_path / "run", start=safe, **LOOP | changes)
    assert not runs.is_run(tmp_path / "run")
