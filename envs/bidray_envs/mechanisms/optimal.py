"""The truthful mechanism of highest expected revenue (Myerson 1981), found by trying every page.

It shows the page of highest virtual welfare, the sum of virtual value x clicks, and charges each ad the price that
makes its true value its best bid. Zhu et al. (2025) prove that this stays optimal when clicks depend on the whole page.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations

import numpy as np
from scipy.optimize import isotonic_regression

from bidray_envs.errors import BidrayError
from bidray_envs.jit import jit
from bidray_envs.mechanisms.auction import EMPTY, Mechanism, Outcome, Requests

MAX_PAGES = 200_000
PRIOR_KNOTS = 48
PRIOR_REQUESTS = 50_000
TIE_SLOPE = 0.01  # keeps ironed stretches rising, so that each virtual value names one bid
FAR = 1e6


@dataclass(frozen=True)
class Prior:
    """What the platform knows of a bid before it is made: a log-linear forecast, and the spread of bids around it.

    The spread is kept as the virtual value, b - (1 - F(b)) / f(b): a rising broken line, in multiples of the forecast.
    """

    slopes: list[float]
    bids: list[float]
    virtual: list[float]

    @staticmethod
    def fit(requests: Requests) -> Prior:
        """Virtual values are the slope of the revenue curve, ironed where it does not rise."""
        requests = requests.thinned(PRIOR_REQUESTS)
        bidding = requests.bid > 0
        terms, log_ratio = _terms(requests)[bidding], np.log((requests.bid / requests.usual)[bidding])
        slopes = np.linalg.lstsq(terms, log_ratio, rcond=1e-6)[0]
        ratios, unsold = np.exp(log_ratio - terms @ slopes), np.linspace(0, 1, PRIOR_KNOTS + 1)
        revenue = np.quantile(ratios, unsold) * (1 - unsold)
        bids, first = np.unique(np.quantile(ratios, (unsold[1:] + unsold[:-1]) / 2), return_index=True)
        ironed = isotonic_regression(-np.diff(revenue) * PRIOR_KNOTS).x[first]
        virtual = ((1 - TIE_SLOPE) * np.minimum(ironed, bids) + TIE_SLOPE * bids).tolist()
        return Prior(slopes.tolist(), [0.0, *bids.tolist(), FAR], [virtual[0] - float(bids[0]), *virtual, FAR])

    def forecast(self, requests: Requests) -> np.ndarray:
        return requests.usual * np.exp(_terms(requests) @ self.slopes)

    def virtual_value(self, bid: np.ndarray, forecast: np.ndarray) -> np.ndarray:
        return forecast * np.interp(bid / forecast, self.bids, self.virtual)

    def bid_for(self, virtual: np.ndarray, forecast: np.ndarray) -> np.ndarray:
        return forecast * np.interp(virtual / forecast, self.virtual, self.bids)


def _terms(requests: Requests) -> np.ndarray:
    target, value = requests.usual / requests.conversion, requests.click * requests.conversion
    time, level = requests.time[:, None], requests.level[:, None]
    return np.stack(np.broadcast_arrays(1.0, np.log(target), np.log(value), np.log(level), time, time**2), -1)


FACE_VALUE = Prior([0.0] * 6, [0.0, FAR], [0.0, FAR])  # maximises welfare instead: VCG over whole pages


@dataclass(frozen=True)
class Enumerated(Mechanism):
    prior: Prior

    def run(self, requests: Requests) -> Outcome:
        pages, forecast = all_pages(requests.ads, requests.layout.slots), self.prior.forecast(requests)
        virtual, click = self.prior.virtual_value(requests.bid, forecast), requests.click.astype(float)
        exposure, knots = np.array(requests.layout.exposure), np.array([self.prior.virtual, self.prior.bids])
        return Outcome(*_solve(pages, exposure, virtual, forecast, click, requests.retention(), knots))


@lru_cache(maxsize=4)
def all_pages(ads: int, slots: int) -> np.ndarray:
    """(pages, slots): every ordered choice of up to `slots` ads, the empty page first."""
    count = sum(math.perm(ads, length) for length in range(slots + 1))
    if count > MAX_PAGES:
        raise BidrayError(
            f"{ads} candidates fill {slots} slots in {count:,} ways and enumeration takes at most {MAX_PAGES:,}; "
            "lower candidates or slots"
        )
    chosen = (page for length in range(slots + 1) for page in permutations(range(ads), length))
    return np.array([page + (EMPTY,) * (slots - len(page)) for page in chosen])


@jit
def _solve(
    pages: np.ndarray,
    exposure: np.ndarray,
    virtual: np.ndarray,
    forecast: np.ndarray,
    click: np.ndarray,
    retention: np.ndarray,
    knots: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    count, slots = pages.shape
    chosen, price = np.empty((len(virtual), slots), np.int64), np.zeros((len(virtual), slots))
    clicks, welfare, own = np.zeros((count, slots)), np.zeros(count), np.zeros(count)
    for r in range(len(virtual)):
        for p in range(count):
            welfare[p] = 0.0
            for k in range(slots):
                ad = pages[p, k]
                if ad != EMPTY:
                    rate = exposure[k] * click[r, ad]
                    for j in range(slots):
                        if pages[p, j] != EMPTY:
                            rate *= retention[r, ad, pages[p, j]]
                    clicks[p, k] = rate
                    welfare[p] += rate * virtual[r, ad]
        best = int(welfare.argmax())
        chosen[r] = pages[best]
        for slot in range(slots):
            ad = pages[best, slot]
            if ad == EMPTY:
                break
            for p in range(count):
                own[p] = 0.0
                for k in range(slots):
                    if pages[p, k] == ad:
                        own[p] = clicks[p, k]
            # Each page's welfare is a line in this ad's virtual value. Walk down their upper envelope: at each
            # corner the ad loses some clicks, and it pays the bid at that corner for them.
            current, paid = best, 0.0
            while own[current] > 0:
                drop, following = np.inf, 0
                for p in range(count):
                    lost = own[current] - own[p]
                    if lost > 0 and welfare[current] - welfare[p] < drop * lost:
                        drop, following = (welfare[current] - welfare[p]) / lost, p
                corner = np.interp((virtual[r, ad] - drop) / forecast[r, ad], knots[0], knots[1])
                paid += (own[current] - own[following]) * corner * forecast[r, ad]
                current = following
            price[r, slot] = paid / own[best]
    return chosen, price
