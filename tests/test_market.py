import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bidray_envs.errors import BidrayError
from bidray_envs.market import LiveDays, live, load_market, reference, simulate_days
from bidray_envs.market.draws import draw_day, relative_rate, tick_sigmas, tick_values
from bidray_envs.market.ranking import auction
from bidray_envs.market.rules import Rules
from bidray_envs.score import score


def test_the_auction_gives_auctionnets_answers(auctionnet):
    log = pyarrow.csv.read_csv(auctionnet / "small_log.csv.gz")
    log = log.sort_by([(name, "ascending") for name in ("timeStepIndex", "pvIndex", "advertiserNumber")])
    bid, slot, cost, least = (
        log[name].to_numpy().reshape(-1, 48) for name in ("bid", "adSlot", "cost", "leastWinningCost")
    )
    our_slot, our_cost, our_least = auction(Rules.of(load_market("sparse")), bid.astype(np.float32))
    assert np.array_equal(our_slot, slot)
    assert np.array_equal(our_cost, cost.astype(np.float32))
    assert np.array_equal(our_least, least[:, 0].astype(np.float32))


@pytest.mark.parametrize(
    ("pricing", "prices"),
    [("gsp", [4, 10, 0, 0, 6]), ("first-price", [6, 20, 0, 0, 10]), ("vcg", [4, 5.84, 0, 0, 4.8])],
)
def test_worked_prices(pricing, prices):
    slot, price, least = auction(Rules.of(load_market("sparse", {"pricing": pricing})), np.float32([[6, 20, 1, 4, 10]]))
    assert slot.tolist() == [[3, 1, 0, 0, 2]]
    assert price[0] == pytest.approx(prices)
    assert least.tolist() == [4]


def test_ties_go_to_the_lower_seat_and_nothing_sells_at_the_reserve():
    bids = np.float32([[1, 2, 2, 2, 2], [0, 3, 0, 2, 0.0001], [0, 0, 0, 0, 0]])
    slot, price, least = auction(Rules.of(load_market("sparse")), bids)
    assert slot.tolist() == [[0, 1, 2, 3, 0], [0, 1, 0, 0, 0], [0] * 5]
    assert price.tolist() == [[0, 2, 2, 2, 0], [0, 2, 0, 0, 0], [0] * 5]
    assert least == pytest.approx([2, 0.0001, 0.0001])


@given(
    advertisers=st.sampled_from([1, 2, 3, 4, 7, 70]),
    slots=st.sampled_from([3, 3, 1]),
    pricing=st.sampled_from(["gsp", "first-price", "vcg"]),
    volume=st.integers(2, 700),
    budget=st.sampled_from([0.5, 20.0, 1e6]),
    deviation=st.sampled_from([0.5, 0.0]),
    seed=st.integers(0, 2**40),
)
def test_the_kernel_agrees_with_the_reference(advertisers, slots, pricing, volume, budget, deviation, seed):
    shape = {"advertisers": advertisers, "slots": slots, "pricing": pricing, "volume": volume, "ticks": 2}
    money = {"budgets": [budget, 3 * budget], "targets": [5], "mean_value": 0.1}
    # Without deviation or spread, equal multipliers make equal bids.
    alike = {"deviation": 0, "deviation_spread": 0, "advertiser_spread": 0} if not deviation else {}
    market = load_market("sparse", shape, money, alike)
    day, rng = LiveDays(market, seed, [3]), np.random.default_rng(seed)
    remaining = day.remaining.copy()
    for tick in range(2):
        multipliers, before = rng.choice([0, 4, 4, 5, 9.0], advertisers), remaining.copy()
        totals = day.step(multipliers, log=True)
        ours, plain = day.logs[0], reference.run_tick(market, day.draws[0], tick, multipliers, remaining)
        for name in ("bid", "slot", "shown", "converted", "least"):
            assert np.array_equal(getattr(ours, name), getattr(plain, name)), name
        assert np.allclose(ours.price, plain.price, rtol=1e-6)
        values = np.stack([tick_values(day.draws[0], tick, seat) for seat in range(advertisers)], 1)
        sums = {
            "mean_value": values.mean(0),
            "mean_bid": plain.bid.mean(0),
            "mean_price": plain.least.mean(),
            "wins": (plain.slot > 0).sum(0),
            "spend": before - remaining,
            "conversions": plain.converted.sum(0),
            "expected": (values * plain.shown).sum(0),
        }
        for name, total in sums.items():
            assert np.allclose(getattr(totals, name), total, rtol=1e-4, atol=1e-5), name
        assert (day.remaining >= 0).all()


def test_a_tick_too_large_for_memory_gives_the_same_day(monkeypatch):
    market = load_market("sparse", {"volume": 20_000, "advertisers": 6, "ticks": 3})
    whole = simulate_days(market, 0, [0], curves=True)
    monkeypatch.setattr(live, "VALUE_BYTES", 30_000)
    pieces = simulate_days(market, 0, [0], curves=True)
    assert np.allclose(pieces.spend, whole.spend, rtol=1e-3)
    assert np.allclose(pieces.mean_value, whole.mean_value, rtol=1e-6)


def test_a_day_does_not_depend_on_the_days_beside_it():
    market = load_market("sparse", {"volume": 5_000, "advertisers": 9, "ticks": 6})
    alone, among = simulate_days(market, 7, [2], curves=True), simulate_days(market, 7, range(5), curves=True)
    for name, array in among[among.day == 2].arrays().items():
        assert np.array_equal(array, alone.arrays()[name]), name


def test_slots_are_shown_and_convert_at_their_probabilities():
    settings = {"volume": 150_000, "advertisers": 8, "ticks": 1, "mean_value": 0.05, "budgets": [1e9], "targets": [9]}
    day = LiveDays(load_market("sparse", settings, {"uncertainty": 0}), 0, [0])
    totals = day.step(np.full(8, 10.0), log=True)
    log = day.logs[0]
    shown = [log.shown[log.slot == slot] for slot in (1, 2, 3)]
    assert [each.mean() for each in shown] == pytest.approx([1, 0.8, 0.48], abs=0.005)
    second, third = ((log.shown * (log.slot == slot)).any(1) for slot in (2, 3))
    assert not (third & ~second).any()
    assert not (log.converted > log.shown).any()
    assert (np.abs(totals.conversions - totals.expected) < 4 * totals.expected**0.5 + 1).all()
    assert totals.conversions.sum() == pytest.approx(totals.expected.sum(), rel=0.02)


def test_values_and_true_rates_follow_their_distributions():
    draws = draw_day(load_market("sparse", {"volume": 30_000, "ticks": 1}), 0, 0)
    values, mean, deviation = tick_values(draws, 0, 5), draws.mean[0, 5], draws.deviation[0, 5]
    above_zero = stats.truncnorm(-mean / deviation, np.inf, mean, deviation)
    assert stats.kstest(values[values > 0], above_zero.cdf).pvalue > 0.001
    relative = tick_sigmas(draws, 0, 5)[values > 0] / values[values > 0]
    assert relative.max() <= 0.3 + 1e-6
    assert np.median(relative) == pytest.approx(draws.uncertainty[5], rel=0.03)
    noise = (np.array([relative_rate(draws, 0, 5, i) for i in np.flatnonzero(values)]) - 1) / relative
    assert stats.kstest(noise, stats.truncnorm(*draws.cut[5]).cdf).pvalue > 0.001


def test_sparse_matches_the_official_days():
    days = simulate_days(load_market("sparse"), 0, range(10))
    spend, conversions = days.spend.sum(1), days.conversions.sum(1)
    assert (days.impressions.sum(1) == 500_000).all()
    assert (spend <= days.budget * (1 + 1e-6)).all()
    assert np.average(days.mean_value, weights=days.impressions) == pytest.approx(0.00051, rel=0.1)
    assert np.average(days.price, weights=days.impressions) == pytest.approx(0.090, rel=0.1)
    assert 0.7 <= (spend / days.budget).mean() <= 0.9
    assert 0.35 <= (spend > days.target * conversions).mean() <= 0.65
    assert 18 <= score(conversions, spend, days.target).mean() <= 26


def test_logged_impressions_add_up_to_the_trajectories():
    tables = []
    market = load_market("dense", {"volume": 3_000, "advertisers": 5, "ticks": 4})
    days = simulate_days(market, 0, [0], on_impressions=tables.append)
    log = {
        name: column.to_numpy()
        for name, column in zip(tables[0].schema.names, pa.concat_tables(tables).columns, strict=True)
    }
    key = log["advertiserNumber"] * 4 + log["timeStepIndex"]
    assert np.bincount(key, log["cost"] * log["isExposed"]) == pytest.approx(days.spend.ravel(), rel=1e-5)
    assert np.bincount(key, log["pValue"] * log["isExposed"]) == pytest.approx(days.expected.ravel(), rel=1e-5)
    assert not log["pValueSigma"].any()


def test_a_market_file_starts_from_a_preset(tmp_path):
    (tmp_path / "market.yaml").write_text("base: dense\nvolume: 50000\n")
    market = load_market(tmp_path / "market.yaml", {"ticks": 24})
    assert (market.mean_value, market.ticks, market.budget_scale) == (0.005, 24, pytest.approx(0.1))
    assert load_market("sparse", {"volume": 100, "budgets": [5], "targets": [0]}).budget_scale == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"advertizers": 3}, "did you mean 'advertisers'"),
        ({"advertisers": 5000}, "4096"),
        ({"advertisers": 4000, "ticks": 100}, "limit of 200,000"),
        ({"volume": 10}, "at least the number of ticks"),
        ({"budgets": [1, 2]}, "2 budgets and 48 targets"),
        ({"reserve": float("nan")}, "reserve"),
    ],
)
def test_bad_markets_are_refused(settings, message):
    with pytest.raises(BidrayError, match=message):
        load_market("sparse", settings)
