"""Import's check that replay reproduces the log, and the accuracy of the curves that it then builds."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bidray
from bidray.importing import import_logs
from bidray_envs import curves
from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.hindsight import hold
from bidray_envs.market.config import load_market
from bidray_envs.market.simulate import simulate_days

PRICE = "leastWinningCost"
AMOUNTS = ["bid", "cost", PRICE]


def make_log(draw_values=None, draw_prices=None, multiplier=10.0, rows_per_tick=10, days=3, advertisers=3):
    """Single-slot second-price auctions, different for each advertiser. Each day spends at most half of its budget."""
    random = np.random.default_rng(0)
    keys = {"deliveryPeriodIndex": days, "advertiserNumber": advertisers, "timeStepIndex": 48, "pvIndex": rows_per_tick}
    log = pd.MultiIndex.from_product(map(range, keys.values()), names=list(keys)).to_frame(index=False)
    log["pValue"] = draw_values(random, len(log)) if draw_values else random.uniform(0.005, 0.05, len(log))
    log[PRICE] = draw_prices(random, len(log)) if draw_prices else random.lognormal(-1, 0.5, len(log))
    log["bid"] = multiplier * log.pValue
    log["xi"] = (log.bid >= log[PRICE]).astype(int)
    log["cost"] = log.xi * log[PRICE]
    log["budget"] = 2 * log.groupby(["deliveryPeriodIndex", "advertiserNumber"]).cost.sum().max()
    return log.assign(conversionAction=0)


def import_frame(log, directory, **options):
    directory.mkdir(exist_ok=True)
    log.to_parquet(directory / "log.parquet")
    return import_logs(directory / "log.parquet", directory / "out", **options)


def replace_price(log, rows, price):
    return log.assign(**{PRICE: log[PRICE].mask(rows, price)})


LOG = make_log()
IS_LOST = LOG.xi == 0
CHANCE = pd.Series(np.random.default_rng(1).random(len(LOG)))
SCOPES = {
    "whole log": (CHANCE >= 0, [0, 1, 2], [0, 1, 2]),
    "one day": (LOG.deliveryPeriodIndex == 1, [1], [0, 1, 2]),
    "one campaign": (LOG.advertiserNumber == 2, [0, 1, 2], [2]),
    "one campaign-day": ((LOG.deliveryPeriodIndex == 1) & (LOG.advertiserNumber == 2), [1], [2]),
}
FAULTS = {
    "first price": ("first_price", lambda rows: LOG.assign(cost=LOG.cost.mask(rows & ~IS_LOST, LOG.bid))),
    "some first prices": (
        "first_price",
        lambda rows: LOG.assign(cost=LOG.cost.mask(rows & ~IS_LOST & (CHANCE < 0.3), LOG.bid)),
    ),
    "empty": ("missing_prices", lambda rows: replace_price(LOG, rows & IS_LOST, np.nan)),
    "0": ("missing_prices", lambda rows: replace_price(LOG, rows & IS_LOST & (CHANCE < 0.5), 0)),
    "0 on wins": ("missing_prices", lambda rows: replace_price(LOG, rows & ~IS_LOST, 0)),
    "-1": ("missing_prices", lambda rows: replace_price(LOG, rows & IS_LOST, -1)),
    "999999": ("missing_prices", lambda rows: replace_price(LOG, rows & IS_LOST & (CHANCE < 0.15), 999_999)),
    "constant": ("missing_prices", lambda rows: replace_price(LOG, rows & IS_LOST, 1)),
    "bid": ("bid_as_price", lambda rows: replace_price(LOG, rows & IS_LOST, LOG.bid)),
    "wins only": ("wins_only", lambda rows: LOG[~(rows & IS_LOST)]),
    "floor": ("win_mismatch", lambda rows: replace_price(LOG, rows & IS_LOST & (CHANCE < 0.3), 0.01)),
    "discount": ("cost_mismatch", lambda rows: LOG.assign(cost=LOG.cost.mask(rows, LOG.cost * 0.7))),
}


def test_agreement_of_a_worked_example(tmp_path):
    columns = ["bid", PRICE, "xi", "adSlot", "cost", "isExposed"]
    rows = [
        (3.0, 1.0, 1, 1, 2.0, 1),  # an upper slot costs more than the price
        (3.0, 1.5, 1, 3, 1.5, 1),
        (3.0, 1.0, 1, 3, 1.0, 0),  # not shown
        (1.0, 1.0, 0, 0, 0.0, 0),  # a lost tie
        (1.0, 4.0, 0, 0, 0.0, 0),
    ]
    constants = {"deliveryPeriodIndex": 0, "timeStepIndex": 47, "budget": 10, "pValue": 0.1, "conversionAction": 0}
    report = import_frame(pd.DataFrame(rows, columns=columns).assign(**constants), tmp_path)
    expected = {"logged_wins": 3, "replayed_wins": 3, "logged_spend": 3.5, "replayed_spend": 2.5, "findings": []}
    assert report["agreement"] == Dataset.open(report["path"]).manifest.agreement == expected


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_located_and_prevents_replay(fault, scope, tmp_path):
    (cause, apply_fault), (rows, days, advertisers) = FAULTS[fault], SCOPES[scope]
    manifest = Dataset.open(import_frame(apply_fault(rows), tmp_path)["path"]).manifest
    finding = manifest.agreement["findings"][0]
    assert (finding["cause"], finding["days"], finding["advertisers"]) == (cause, days, advertisers)
    assert manifest.get_replay_refusal() == finding["message"] and not manifest.has_curves
    assert manifest.has_prices == (cause in ("first_price", "cost_mismatch"))


def test_fee_on_every_win_prevents_replay(tmp_path):
    log = LOG[IS_LOST | (LOG.bid > 1.25 * LOG.cost)]
    report = import_frame(log.assign(cost=log.cost * 1.2), tmp_path)
    assert [finding["cause"] for finding in report["agreement"]["findings"]] == ["cost_mismatch"]


def test_first_price_log_prints_its_agreement_and_still_trains(cli, tmp_path):
    log = LOG.assign(cost=LOG.bid * LOG.xi)
    log.to_csv(tmp_path / "log.csv")
    output = cli("import", tmp_path / "log.csv", "--out", tmp_path / "data").stdout
    assert f"({LOG.cost.sum() / log.cost.sum():.1%})" in output and "first-price" in output
    assert bidray.train("bc", tmp_path / "data", tmp_path / "run", updates=2, validations=1)["updates"] == 2


@pytest.mark.parametrize("scope", ["whole log", "one campaign-day"])
@pytest.mark.parametrize(
    ("columns", "factor", "unit"),
    [
        *((columns, 1000, "CPM") for columns in (AMOUNTS, ["bid"], ["cost"], [PRICE], ["bid", PRICE])),
        (AMOUNTS, 100, "cents"),
        (AMOUNTS, 1e6, "micros"),
    ],
)
def test_another_unit_is_rejected_by_name(columns, factor, unit, scope, tmp_path):
    log = LOG.copy()
    log.loc[SCOPES[scope][0], columns] *= factor
    with pytest.raises(BidrayError, match=f"log.parquet: .*unit.*{unit}"):
        import_frame(log, tmp_path)
    assert not (tmp_path / "out").exists()


def stop_at_budget(log):
    """Bids are still logged after a third of the budget, which becomes the budget, is spent."""
    budget = log.budget / 3
    is_affordable = log.groupby(["deliveryPeriodIndex", "advertiserNumber"]).cost.cumsum() <= budget
    return log.assign(budget=budget, xi=log.xi * is_affordable, cost=log.cost * is_affordable)


ORDINARY_LOGS = {
    "plain": lambda: LOG,
    "rounded amounts": lambda: LOG.round(dict.fromkeys(AMOUNTS, 2)),
    "rounded prices": lambda: LOG.round({"cost": 2, PRICE: 2}),
    "reserve price": lambda: make_log(draw_prices=lambda random, size: random.lognormal(-1, 0.5, size).clip(min=0.3)),
    "free auctions": lambda: make_log(draw_prices=lambda random, size: random.normal(0.3, 0.3, size).clip(min=0)),
    "two prices": lambda: make_log(lambda _, size: 0.1, lambda random, size: random.choice([0.5, 2], size)),
    "ties": lambda: make_log(lambda _, size: 0.125, lambda random, size: random.integers(1, 7, size), multiplier=24),
    "bids after the budget is spent": lambda: stop_at_budget(LOG),
    "twice the budget": lambda: LOG.assign(budget=LOG.budget / 4),
    "few rows a campaign": lambda: make_log(rows_per_tick=1, advertisers=200).sample(2000, random_state=0),
    "prices of wins left to cost": lambda: replace_price(LOG, ~IS_LOST, np.nan),
}


@pytest.mark.parametrize("name", ORDINARY_LOGS)
def test_ordinary_second_price_log_agrees_with_replay(name, tmp_path):
    report = import_frame(ORDINARY_LOGS[name](), tmp_path)
    agreement = report["agreement"]
    assert report["has_curves"] and agreement["findings"] == []
    if name != "twice the budget":
        assert agreement["replayed_wins"] == pytest.approx(agreement["logged_wins"], rel=0.005)
        assert agreement["replayed_spend"] == pytest.approx(agreement["logged_spend"], rel=0.005)


@pytest.mark.parametrize(
    ("settings", "decimals"), [({"advertisers": 4}, 4), ({}, 10), ({}, 3), ({"slots": 1, "reserve": 0.05}, 10)]
)
def test_simulated_gsp_log_keeps_its_curves(settings, decimals, tmp_path):
    batches = []
    market = load_market("dense", {"volume": 1_000, "advertisers": 8} | settings)
    simulate_days(market, 0, [0, 1], on_impressions=batches.append)
    log = pa.concat_tables(batches).to_pandas().astype(dict.fromkeys(AMOUNTS, float))
    assert import_frame(log.round(dict.fromkeys(AMOUNTS, decimals)), tmp_path)["replay_refusal"] is None


@pytest.mark.parametrize("placeholder", [np.nan, 0, -1, 999, 999_999, np.inf])
def test_a_few_unknown_prices_are_neither_won_nor_averaged(placeholder, tmp_path):
    is_unknown = IS_LOST & (CHANCE < 0.01)
    log = replace_price(LOG, is_unknown, placeholder)
    report = import_frame(log, tmp_path / "a")
    assert report["repairs"]["auctions of unknown or outlying price, which replay does not win"] == is_unknown.sum()
    assert report["fingerprint"] == import_frame(log.sample(frac=1, random_state=0), tmp_path / "b")["fingerprint"]
    known = LOG[~is_unknown]
    episodes = Dataset.open(report["path"]).load([0, 1, 2], curves=True)
    mean_prices = known.groupby(["deliveryPeriodIndex", "advertiserNumber", "timeStepIndex"])[PRICE].mean()
    np.testing.assert_allclose(episodes.price.ravel(), mean_prices, rtol=1e-5)
    for multiplier in (0.1, 10, 30):
        np.testing.assert_allclose(replay_curves(episodes, multiplier), replay_impressions(known, multiplier), 0.01)


def replay_impressions(log, multiplier):
    won = log[multiplier * log.pValue >= log[PRICE]]
    return won[PRICE].sum(), won.pValue.sum()


def replay_curves(episodes, multiplier):
    """Spend and value without a budget, checked to be the same from both readers of the curves."""
    rows, multipliers = np.arange(len(episodes)), np.full(len(episodes), float(multiplier))
    totals = hold(episodes.curves, rows, 0 * rows, multipliers, np.full(len(rows), np.inf)).sum(1)
    by_tick = sum(curves.respond(episodes.curves, rows, tick, multipliers) for tick in range(episodes.ticks))
    np.testing.assert_allclose(by_tick[:2].sum(1), totals)
    return totals


def draw_tiers(random, size):
    return np.resize([0.001, 0.01, 0.1], size)


CURVE_SHAPES = {
    "tiers at one price": (draw_tiers, lambda *_: 0.05, 3, [0.4, 0.499, 0.501, 4.9, 5, 5.1, 33, 49.9, 50.1, 999]),
    "tiers over a floor": (
        draw_tiers,
        lambda random, size: random.lognormal(-3, 0.7, size).clip(min=0.05),
        300,
        [0.49, 0.51, 1, 4.7, 5.05, 10],
    ),
    "heavy-tailed prices": (None, lambda random, size: random.lognormal(-1, 2.5, size), 500, [4, 7, 11, 23, 37]),
}


@pytest.mark.parametrize("shape", CURVE_SHAPES)
def test_curves_match_replay_on_impressions(shape, tmp_path):
    draw_values, draw_prices, rows_per_tick, multipliers = CURVE_SHAPES[shape]
    log = make_log(draw_values, draw_prices, rows_per_tick=rows_per_tick, days=1, advertisers=1)
    episodes = Dataset.open(import_frame(log, tmp_path)["path"]).load([0], curves=True)
    for multiplier in multipliers:
        np.testing.assert_allclose(replay_curves(episodes, multiplier), replay_impressions(log, multiplier), 0.01)
