"""Requests, the click model, the auctions that need no net, and the metrics."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidray_envs.dataset import Dataset
from bidray_envs.errors import BidrayError
from bidray_envs.market import LiveDays, reference
from bidray_envs.mechanisms import metrics
from bidray_envs.mechanisms.auction import EMPTY, Layout, Mechanism, Requests
from bidray_envs.mechanisms.draw import AuctionSettings, draw_requests, market_of
from bidray_envs.mechanisms.optimal import FACE_VALUE, Enumerated, Prior, all_pages
from bidray_envs.mechanisms.ranked import Ranked, Ugsp
from bidray_envs.mechanisms.tuning import tune_ugsp


def requests_of(bid, exposure=(1.0,), distraction=0.0, substitution=0.0, **arrays):
    bid = np.atleast_2d(np.asarray(bid, float))
    values = {"usual": 1.0, "click": 0.1, "cart": 0.2, "conversion": 0.05, "order": 10.0, "kin": 0, "ahead": 0}
    values |= {"advertiser": np.arange(bid.shape[1]), "category": np.arange(bid.shape[1]), **arrays}
    return Requests(
        Layout(exposure, 1e-9, distraction, substitution, bid.shape[1]),
        bid=bid,
        **{name: np.broadcast_to(value, bid.shape).copy() for name, value in values.items()},
        day=np.zeros(len(bid), int),
        time=np.zeros(len(bid)),
        level=np.ones(len(bid)),
    )


def random_requests(seed, count, exposure=(1.0, 0.8, 0.48), **effects):
    rng = np.random.default_rng(seed)
    bid, click, order = rng.lognormal(0, 0.4, (3, count, 5))
    return requests_of(
        bid, exposure, click=0.05 * click, order=order, category=rng.integers(2, size=bid.shape), **effects
    )


def isic(mechanism, requests):
    return np.divide(*map(np.sum, metrics.isic(mechanism, requests)))


class SquareRoot(Ranked):
    """The score is sqrt(bid) x click rate, priced by the approximate inverse."""

    def quote(self, requests):
        return np.sqrt(requests.bid) * requests.click, requests.click / np.sqrt(requests.bid)


@pytest.fixture(scope="module")
def dataset(small_dataset):
    return Dataset.open(small_dataset)


def test_requests_hold_the_markets_values_and_logged_bids(dataset):
    market, day = market_of(dataset), 3
    requests = draw_requests(dataset, [day], AuctionSettings(requests=40, candidates=market.advertisers))
    live, logged, logs = LiveDays(market, 0, [day]), dataset.load([day]), []
    for tick in range(market.ticks // 2):
        live.step(logged.action[:, tick].astype(float), log=True)
        logs.append(live.logs[0].bid)
    early = requests[requests.time < 0.5]
    assert len(early) > 5
    for row in range(len(early)):
        bids = (early.bid * early.click)[row, np.argsort(early.advertiser[row])]
        market_bids = logs[round(early.time[row] * market.ticks)]
        assert np.median(np.abs(market_bids - bids), axis=1).min() < 1e-6
    assert (requests.conversion <= requests.cart).all() and (requests.cart <= 1).all()


def test_a_days_requests_do_not_depend_on_the_other_days(dataset):
    settings = AuctionSettings(requests=20)
    alone, among = draw_requests(dataset, [7], settings), draw_requests(dataset, [2, 7, 8], settings)
    np.testing.assert_array_equal(alone.order, among[among.day == 7].order)
    assert not np.array_equal(alone.order, among[among.day == 8].order)


@pytest.mark.parametrize(
    ("settings", "message"), [({"slots": 10}, "more than 10 candidates"), ({"requests": 10**6}, "lower requests")]
)
def test_impossible_draws_are_refused(dataset, settings, message):
    with pytest.raises(BidrayError, match=message):
        draw_requests(dataset, dataset.days, AuctionSettings(**settings))


def test_imported_data_is_refused(dataset):
    imported = replace(dataset, manifest=dataset.manifest.model_copy(update={"origin": "imported"}))
    with pytest.raises(BidrayError, match="bidray simulate"):
        draw_requests(imported, [0], AuctionSettings())


@pytest.mark.parametrize("pricing", ["gsp", "first-price", "vcg"])
def test_plain_auctions_charge_the_markets_prices(dataset, pricing):
    requests = draw_requests(dataset, [1], AuctionSettings(requests=30))
    market = market_of(dataset).model_copy(update={"pricing": pricing})
    page, price = Ugsp(pricing=pricing).run(requests)
    ranked = -np.sort(-requests.bid * requests.click)[:, :4]
    expected = np.array([reference.prices(market, row.tolist()) for row in ranked])
    np.testing.assert_allclose(price * requests.on(page).click, expected * (expected > market.reserve), rtol=1e-4)


def test_clicks_depend_on_the_whole_page():
    requests = requests_of(
        [[1, 1, 1]] * 3, (1.0, 0.5), 0.2, 0.5, click=[0.1, 0.3, 0.3], order=[30, 10, 10], category=[0, 0, 1]
    )
    clicks = requests.clicks(np.array([[0, 1], [0, 2], [0, EMPTY]]))
    expected = [[0.1 * 0.85 * 0.625, 0.15 * 0.95 * 0.875], [0.1 * 0.85, 0.15 * 0.95], [0.1, 0]]
    np.testing.assert_allclose(clicks, expected)


def test_ugsp_and_the_metrics_on_a_worked_example():
    requests = requests_of([2.0, 1.5, 1.0], click=[0.1, 0.1, 0.2], cart=[0.2, 0.6, 0.1])
    outcome = Ugsp({"cart": 2.0}).run(requests)  # scores 0.24, 0.27 and 0.24
    assert outcome.page.tolist() == [[1]]
    expected = {"rpm": 120, "ctr": 0.1, "acr": 0.06, "cvr": 0.005, "gpm": 50, "utility": 30}
    assert metrics.means(requests, outcome) == pytest.approx(expected)
    assert metrics.above_bid(requests, outcome) == 0
    assert metrics.above_bid(requests, outcome._replace(price=outcome.price + 0.4)) == 1


@given(st.integers(0, 999), st.floats(-3, 3), st.floats(0.5, 1.5), st.floats(-0.05, 0.05))
def test_ugsp_charges_the_critical_bid_and_never_more_than_the_bid(seed, bonus, squash, offset):
    requests, mechanism = random_requests(seed, 20), Ugsp({"gmv": bonus}, squash, offset)
    outcome = mechanism.run(requests)
    np.testing.assert_allclose(outcome.price, mechanism.run_exactly(requests).price, atol=1e-5)
    assert metrics.above_bid(requests, outcome) == 0
    fast, plain = (kind.run_alone(mechanism, requests, requests.bid * 0.7) for kind in (Ranked, Mechanism))
    np.testing.assert_allclose(fast, plain)


def test_isic_has_its_known_values():
    one, three = random_requests(0, 5_000, (1.0,)), random_requests(0, 5_000)
    assert isic(Ugsp(pricing="first-price"), one) == pytest.approx(0, abs=1e-9)
    assert isic(Ugsp(), one) == pytest.approx(1, abs=0.01)
    assert isic(Ugsp(pricing="vcg"), three) == pytest.approx(1, abs=0.01)
    assert isic(Ugsp(), three) < 0.9
    assert isic(SquareRoot(), one) < 0.7


def test_regret_and_overcharge_on_a_worked_example():
    requests = requests_of([[1.0, 0.5]] * 200)
    found = metrics.incentives(Ugsp(pricing="first-price"), requests)
    assert found["overcharge"].mean() == pytest.approx(50, abs=0.5)  # 0.1 clicks at 1 rather than 0.5, per mille
    assert ((found["regret"] > 45) & (found["regret"] <= 50)).all()
    assert metrics.incentives(Ugsp(), requests)["regret"].max() == pytest.approx(0, abs=1e-9)


def test_monotonicity_and_payment_error_catch_bent_scores():
    class Falling(Ranked):
        def quote(self, requests):
            return 1 / requests.bid, 1 / requests.bid**2

    requests = requests_of([4.0, 1.0])
    assert metrics.monotonicity(SquareRoot(), requests) == 1
    assert metrics.monotonicity(Falling(), requests) == -1
    assert metrics.payment_error(SquareRoot(), requests) == pytest.approx(1, abs=1e-4)  # it pays 2 and 1 would win


def test_the_optimal_auction_of_two_uniform_bidders_earns_five_twelfths():
    requests = requests_of(np.random.default_rng(0).random((40_000, 2)), click=1.0)
    prior = Prior.fit(requests)
    assert prior.bid_for(np.zeros(1), prior.forecast(requests)[0, 0]) == pytest.approx(0.5, abs=0.03)
    assert metrics.means(requests, Enumerated(prior).run(requests))["rpm"] == pytest.approx(5_000 / 12, rel=0.01)


def test_enumeration_without_page_effects_is_the_markets_vcg():
    requests = random_requests(1, 50)
    np.testing.assert_allclose(Enumerated(FACE_VALUE).run(requests), Ugsp(pricing="vcg").run(requests))


def test_enumeration_finds_the_best_page_and_is_truthful():
    requests = random_requests(2, 100, distraction=0.2, substitution=0.5)
    prior = Prior.fit(requests)
    virtual = requests.bidding(prior.virtual_value(requests.bid, prior.forecast(requests)))

    def welfare(page):
        return (requests.clicks(page) * virtual.on(page).bid).sum(1)

    pages = [page + (EMPTY,) * (3 - size) for size in range(4) for page in permutations(range(5), size)]
    best = np.max([welfare(np.tile(page, (100, 1))) for page in pages], 0)
    np.testing.assert_allclose(welfare(Enumerated(prior).run(requests).page), best)
    found = metrics.incentives(Enumerated(prior), requests)
    assert found["regret"].max() < 1e-6
    assert abs(found["overcharge"].mean()) < 1  # of an RPM near 90


def test_too_many_pages_are_refused():
    with pytest.raises(BidrayError, match="lower candidates"):
        all_pages(64, 8)


def test_tuning_for_clicks_alone_finds_the_ranking_by_click_rate():
    train, held_out = random_requests(3, 300), random_requests(4, 300)
    tuned = tune_ugsp(train, held_out, metrics.Mix(rpm_weight=0, ctr_weight=1))
    best = (-np.sort(-held_out.click)[:, :3] @ held_out.layout.exposure).mean()
    assert metrics.baseline(held_out)["ctr"] < 0.95 * best
    assert metrics.means(held_out, tuned.run(held_out))["ctr"] > 0.99 * best
