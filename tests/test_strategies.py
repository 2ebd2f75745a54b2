import pickle
import threading
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pytest

import bidray
from bidray import BidrayError
from bidray.policies import find_policy
from bidray_envs.bidders import Fixed
from bidray_envs.dataset import Dataset
from bidray_envs.features import COLUMN, STATE_SIZE
from bidray_envs.forecast import Forecast
from bidray_envs.market import load_market
from bidray_envs.market.simulate import market_forecast
from bidray_envs.market.trial import live_outcomes
from bidray_envs.outcomes import Outcomes
from bidray_envs.plugins.factory import PolicyFactory
from bidray_envs.strategies import live_strategy, replay_strategy
from policies_for_serving import trained

SMALL = {"volume": 12_000, "advertisers": 16, "ticks": 12}


class Generous:
    def reset(self):
        self.remaining_budget = self.budget

    def bidding(self, tick, values, *rest):
        return 1.5 * self.cpa * values


@pytest.fixture(scope="module")
def stored(make_dataset):
    """The first two days of `small_dataset`, with their impressions."""
    return Dataset.open(make_dataset(days=2, impressions=True, **SMALL))


@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_a_strategy_replays_like_the_same_multiplier_on_curves(small_dataset, scale):
    dataset = Dataset.open(small_dataset)
    episodes = dataset.load([4, 5], curves=True)
    wanted = Outcomes.replayed(Fixed(Forecast.of([episodes]), 1.5), episodes, scale, seed=3)
    found = replay_strategy(Generous, dataset, [4, 5], scale, 3)
    np.testing.assert_array_equal(found[:3], wanted[:3])
    np.testing.assert_allclose(found.spend, wanted.spend, rtol=0.05)
    np.testing.assert_allclose(found.expected, wanted.expected, rtol=0.05)
    assert found.expected.sum() == pytest.approx(wanted.expected.sum(), rel=0.005)
    assert (found.conversions == wanted.conversions).mean() > 0.9 and found.conversions.any()
    assert (found.spend <= found.budget * (1 + 1e-12)).all() and np.isclose(found.spend, found.budget).any()


def test_stored_and_regenerated_impressions_agree(small_dataset, stored):
    again = replay_strategy(Generous, Dataset.open(small_dataset), [0, 1], 1.0, 0)
    np.testing.assert_array_equal(replay_strategy(Generous, stored, [0, 1], 1.0, 0), again)


def test_a_strategy_meets_the_live_market_like_the_same_multiplier():
    market = load_market("sparse", SMALL)
    wanted = live_outcomes(market, 2, [7, 8], Fixed(market_forecast(market), 1.5), 3, 0.5)
    np.testing.assert_allclose(live_strategy(Generous, market, 2, [7, 8], 3, 0.5), wanted, rtol=1e-4)


class Auditor(Generous):
    """Checks what it is told against its own books."""

    calls: ClassVar[list] = []

    def bidding(self, tick, values, sigmas, offered, bids, auction, impression, prices):
        assert values.shape == sigmas.shape and values.dtype == float and (sigmas <= 0.3001 * values).all()
        assert [len(history) for history in (offered, bids, auction, impression, prices)] == [tick] * 5
        spend = 0.0
        for pairs, bid, result, shown, price in zip(offered, bids, auction, impression, prices, strict=True):
            count = len(bid)
            assert (pairs.shape, result.shape, shown.shape, price.shape) == (
                (count, 2),
                (count, 3),
                (count, 2),
                (count,),
            )
            won, slot, cost = result.T
            assert ((slot > 0) == won).all() and (shown[:, 0] <= won).all() and not shown[shown[:, 0] == 0, 1].any()
            assert (cost <= bid * (1 + 1e-6)).all() and (cost >= won * price).all()
            spend += cost @ shown[:, 0]
        assert self.remaining_budget == pytest.approx(self.budget - spend, abs=1e-4) and self.remaining_budget >= 0.1
        self.calls.append(sum(shown[:, 1].sum() for shown in impression))
        values *= 1.5 * self.cpa
        return np.where(values > 0, values, -1)[None]


def test_histories_add_up_under_both_protocols(small_dataset):
    dataset, market = Dataset.open(small_dataset), load_market("sparse", SMALL)
    for run in (lambda kind: replay_strategy(kind, dataset, [2]), lambda kind: live_strategy(kind, market, 0, [2], 8)):
        Auditor.calls.clear()
        np.testing.assert_array_equal(run(Auditor), run(Generous))
        assert len(Auditor.calls) > 40 and any(Auditor.calls)


@pytest.mark.parametrize(
    "members, message",
    [
        ({"__init__": lambda self, model: None}, "Mine could not be built: TypeError"),
        (
            {"reset": lambda self: {}["x"]},
            r"Mine failed in reset\(\): KeyError: 'x' \(.*test_strategies.py, line \d+\)$",
        ),
        ({"bidding": lambda self, tick, values, *_: values * (1 / (2 - tick))}, "at tick 2: ZeroDivisionError"),
        ({"bidding": lambda self, tick, values, *_: values[:3]}, r"must return \d+ bids"),
        ({"bidding": lambda self, tick, values, *_: values * np.nan}, "not a number"),
    ],
)
def test_a_users_mistake_is_one_line(stored, members, message):
    with pytest.raises(BidrayError, match=message) as caught:
        replay_strategy(type("Mine", (Generous,), members), stored, [0])
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("change", [{"origin": "imported"}, {"seats": ["a run"]}, {"seed": 1}])
def test_days_that_cannot_be_made_again_ask_for_impressions(small_dataset, change):
    dataset = Dataset.open(small_dataset)
    with pytest.raises(BidrayError, match="--impressions"):
        replay_strategy(Generous, replace(dataset, manifest=dataset.manifest.model_copy(update=change)), [0])


@pytest.mark.parametrize(
    "change, cause",
    [({"replay_refusal": "winners paid their bids"}, "winners paid"), ({"has_prices": False}, "lost auctions")],
)
def test_a_dataset_that_replay_would_misprice_is_rejected(stored, change, cause):
    with pytest.raises(BidrayError, match=f"cannot be replayed: .*{cause}"):
        replay_strategy(Generous, replace(stored, manifest=stored.manifest.model_copy(update=change)), [0])


def test_a_first_price_market_is_not_replayed(make_dataset):
    dataset = Dataset.open(make_dataset(days=1, curves=False, pricing="first-price", **SMALL))
    with pytest.raises(BidrayError, match="pricing=first-price"):
        replay_strategy(Generous, dataset, [0])


class Stateful:
    """Bids like `Generous` only if it is new for each campaign and was built with that campaign's CPA."""

    def __init__(self, budget=100, name="Stateful", cpa=2, category=1, factor=1.5):
        self.initial, self.multiplier, self.ticks = (budget, cpa, category), factor * cpa, []

    def reset(self):
        assert self.initial == (self.budget, self.cpa, self.category)

    def bidding(self, tick, values, *histories):
        self.ticks.append(tick)
        return self.multiplier * values * (len(self.ticks) == tick + 1)


class Forwarding(Stateful):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


class CpaOnly:
    bidding = Stateful.bidding

    def __init__(self, name, cpa):
        self.multiplier, self.ticks = 1.5 * cpa, []


class ForwardingToCpaOnly(CpaOnly):
    def __init__(self, **kwargs):
        super().__init__("forwarding", **kwargs)


class Locked(Generous):
    """Has state, and a member that `deepcopy` rejects."""

    def __init__(self, factor):
        self.state = {"lock": threading.Lock(), "numpy": np, "factors": [factor] * 12}

    def bidding(self, tick, values, *histories):
        return self.state["factors"].pop() * self.cpa * values


@pytest.mark.parametrize(
    "source",
    [
        Stateful,
        Forwarding,
        CpaOnly,
        ForwardingToCpaOnly,
        partial(Stateful, budget=3000, cpa=80),
        lambda **campaign: Stateful(**campaign),
        Locked(1.5),
        f"{__file__}:Stateful",
        f"{__file__}:Locked factor=1.5",
    ],
    ids=lambda source: PolicyFactory(source).name.rpartition(":")[2],
)
def test_each_campaign_gets_a_new_strategy_built_for_it(stored, source):
    market, strategy = load_market("sparse", SMALL), find_policy(source).strategy
    np.testing.assert_array_equal(replay_strategy(strategy, stored, [0]), replay_strategy(Generous, stored, [0]))
    np.testing.assert_array_equal(
        live_strategy(strategy, market, 0, [0], 2), live_strategy(Generous, market, 0, [0], 2)
    )


def test_a_campaigns_own_field_cannot_be_an_argument(stored):
    with pytest.raises(BidrayError, match="budget comes from each campaign"):
        replay_strategy(f"{__file__}:Stateful budget=5", stored, [0])


def test_a_plugins_factory_is_pickled_by_name(stored):
    factory = PolicyFactory(f"{__file__}:Locked factor=0.5")
    factory.create()
    assert pickle.loads(pickle.dumps(factory)).create().state["factors"][0] == 0.5


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_histories_stay_indexed_by_tick_after_empty_ticks(tmp_path):
    header = "deliveryPeriodIndex,advertiserNumber,budget,CPAConstraint,timeStepIndex,pValue,bid,xi,cost"
    won_and_lost = "0.02,0.2,1,0.1,0,0.1", "0.01,0.1,0,0,0,0.3"
    rows = [f"1,0,50,10,{tick},{auction}" for tick in (2, 3, 5) for auction in won_and_lost]
    (tmp_path / "log.csv").write_text("\n".join([f"{header},conversionAction,leastWinningCost", *rows]))
    bidray.import_logs([tmp_path / "log.csv"], tmp_path / "log", impressions=True, ticks=6)
    calls = {}

    class Averaging(Generous):
        def bidding(self, tick, values, sigmas, offered, bids, auction, impression, prices):
            win_rate = np.mean([np.mean(result[:, 0]) for result in auction])
            calls[tick] = [len(bids[index]) for index in range(tick)], win_rate, np.concatenate(prices).mean()
            assert isinstance(auction[0][:, 2].sum(), float)
            return self.cpa * values * 1.5

    dataset = Dataset.open(tmp_path / "log")
    assert replay_strategy(Averaging, dataset, [1]).expected == pytest.approx([0.06])
    assert calls[2] == ([0, 0], 0, 0) and calls[5] == ([0, 0, 2, 2, 0], 0.2, pytest.approx(0.2)) and len(calls) == 3
    with pytest.raises(BidrayError, match="tick 1 had no impressions"):
        replay_strategy(type("Mine", (), {"bidding": lambda self, *arguments: arguments[-1][-1].max()}), dataset, [1])


class Decaying:
    """A multiplier policy that has state and no `reset`."""

    def __init__(self, factor=2.0):
        self.factor = factor

    def act(self, observation):
        self.factor *= 0.9
        return list(self.factor * observation[:, COLUMN["target"]])


class Overwriting(Decaying):
    def reset(self, campaigns):
        self.factor, campaigns.budget[:] = 2.0, 0


@pytest.mark.parametrize(
    "policy",
    [Decaying(), Overwriting(), partial(Decaying, 2.0), f"{__file__}:Decaying factor=2"],
    ids=lambda policy: type(policy).__name__,
)
def test_a_multiplier_policy_scores_the_same_in_any_form(small_dataset, policy):
    expected, actual = (bidray.evaluate(source, small_dataset, budget="0.5,1") for source in (Decaying, policy))
    assert [row["expected_score"] for row in actual["results"]] == [
        row["expected_score"] for row in expected["results"]
    ]


def test_a_loaded_policy_reports_the_days_that_it_has_seen(small_dataset):
    path = trained("iql", small_dataset)
    policies = [path, bidray.load_policy(path, max_step=None), bidray.load_policy(path, max_multiple=0.1)]
    by_path, loaded, limited = bidray.evaluate(policies, small_dataset, days=[0, 1])["results"]
    assert by_path["overlap"] == loaded["overlap"] == 2
    assert limited["cost"] < loaded["cost"] == pytest.approx(by_path["cost"], rel=0.01)


@pytest.mark.parametrize("protocol", ["replay", "market"])
def test_evaluate_takes_a_strategy_in_any_form(stored, protocol):
    sources = [Generous, Locked(1.5), partial(Stateful, factor=1.5), f"{__file__}:Locked factor=1.5"]
    rows = bidray.evaluate(sources, stored.root.path, protocol=protocol, seats=1)["results"]
    assert len(rows) == 4 and len({row["expected_score"] for row in rows}) == 1 and rows[0]["expected_score"] > 0


def test_a_policy_object_gets_the_warnings_of_its_directory(small_dataset):
    path = trained("iql", small_dataset)
    policies = [path, bidray.load_policy(path), bidray.auctionnet_strategy(path)]
    by_path, loaded, strategy = bidray.evaluate(policies, small_dataset, days=[0], budget=1000)["results"]
    assert by_path["warnings"] == loaded["warnings"] == strategy["warnings"]
    assert "outside its training range" in by_path["warnings"][0]


def test_an_object_without_a_policy_method_is_rejected(small_dataset):
    with pytest.raises(BidrayError, match="dict is not a policy"):
        bidray.evaluate({"run": 1}, small_dataset)


def test_a_policy_plays_as_a_strategy_as_it_does_as_a_bidder(small_dataset):
    path, market = trained("gave", small_dataset, conversions="expected"), load_market("sparse", SMALL)
    found = live_strategy(bidray.auctionnet_strategy(path), market, 0, [1], 3)
    np.testing.assert_allclose(found, live_outcomes(market, 0, [1], bidray.load_policy(path), 3), rtol=1e-3)


def runner_arguments(log, advertiser, ticks):
    """For each tick, its values, sigmas and entry in each history."""
    rows = {name: log[name].to_numpy()[log["advertiserNumber"].to_numpy() == advertiser] for name in log.column_names}
    groups = "pValue pValueSigma", "bid", "xi adSlot cost", "isExposed conversionAction", "leastWinningCost"
    for tick in range(ticks):
        now = rows["timeStepIndex"] == tick
        entries = [np.stack([rows[name][now] for name in group.split()], 1).astype(float) for group in groups]
        yield [entry[:, 0] if entry.shape[1] == 1 else entry for entry in entries]


def observed(strategy, entries, ticks):
    for tick in ticks:
        bids = strategy.bidding(tick, *entries[tick][0].T, *([each[i] for each in entries[:tick]] for i in range(5)))
        assert bids.shape == entries[tick][1].shape
        yield strategy.day.observation[0]


def test_an_imported_logs_history_gives_its_states(auctionnet, tmp_path):
    bidray.import_logs([auctionnet / "small_log.csv.gz"], tmp_path / "log", impressions=True)
    dataset = Dataset.open(tmp_path / "log")
    episodes, log = dataset.load(dataset.days), pa.Table.from_batches(dataset.scan_impressions(dataset.days))
    strategy = bidray.auctionnet_strategy(trained("iql", tmp_path / "log"))
    for row in range(0, len(episodes), 4):
        strategy.budget, strategy.cpa = episodes.budget[row], episodes.target[row]
        strategy.reset()
        entries = list(runner_arguments(log, episodes.advertiser[row], 48))
        found = np.array(list(observed(strategy, entries, range(48))))
        np.testing.assert_allclose(found[:, :STATE_SIZE], episodes.state[row], rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(found, episodes.observations()[row], rtol=1e-4, atol=1e-5)
        np.testing.assert_array_equal(list(observed(strategy, entries, [30, 30, 33, 5])), found[[30, 30, 33, 5]])


def test_the_offline_runners_exposure_column_hides_no_spend(small_dataset):
    strategy = bidray.auctionnet_strategy(trained("iql", small_dataset), budget=10, cpa=80)
    assert (strategy.name, strategy.category, strategy.remaining_budget) == ("BidrayStrategy", 1, 10)
    offered, auction = np.array([[0.1, 0], [0.2, 0], [0.4, 0]]), np.array([[1, 1, 2.0], [1, 1, 3.0], [0, 0, 0]])
    tick = [offered, np.ones(3), auction, np.array([[0, 0], [1, 1], [0, 0]]), np.ones(3)]
    (seen,) = observed(strategy, [tick, tick], [1])
    assert seen[[COLUMN["spend"], COLUMN["expected"], COLUMN["conversions"]]] == pytest.approx([5, 0.3, 1])
