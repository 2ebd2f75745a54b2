"""Contextual Generative Auction (Zhu et al., KDD 2025): an auction for pages whose ads affect each other's clicks.

An evaluator learns each ad's click rate on a whole page from logged clicks. A generator writes the page slot by slot,
and is trained by policy gradient on the virtual welfare that the evaluator predicts. A payment net raises revenue
under an augmented Lagrangian on ex-post regret. None of them sees the true click model.

Departures: the three train side by side, each on its own loss; the evaluator sums over pairs of ads; a page's reward
is its whole virtual welfare, less the mean of the request's other pages; and the payment net blends the bids at which
a winner would tie with its nearest rivals, where the paper scales the winner's own bid.
"""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from bidray_algos.mechanisms.base import FEATURES, AuctionData, MechanismModel, MechanismSettings, chunks
from bidray_algos.model import Batch, Losses
from bidray_algos.networks import mlp
from bidray_envs.errors import BidrayError
from bidray_envs.mechanisms import metrics
from bidray_envs.mechanisms.auction import EMPTY, Mechanism, Outcome, Requests
from bidray_envs.mechanisms.optimal import Prior
from bidray_envs.mechanisms.ranked import rank

BARRED = -1e4  # the logit of an ad that cannot take a slot
LOG_NOISE, LOG_CUT = 0.5, 0.1  # logged pages are GSP's with this noise on log scores, and end early at this rate
MISREPORTS = np.array([0.3, 0.5, 0.6, 0.7, 0.78, 0.86, 0.93, 1.0, 1.1, 1.25, 1.6])  # one is drawn between each two
MULTIPLIER_RATE = 0.1
REGRET_COST = 2.0  # in validation; above 1, so that overcharging never wins
REGRET_REQUESTS = 100


class CgaSettings(MechanismSettings):
    updates: int = Field(1_500, ge=1, le=10**9)
    batch_size: int = Field(64, ge=2, le=1 << 14)
    """Requests per update. The payment net takes half of them."""
    learning_rate: float = Field(5e-3, gt=0)
    validations: int = Field(3, ge=1, le=10_000)
    views: int = Field(100, ge=1, le=10**9)
    """Users who see each logged page. Their clicks are the evaluator's only labels."""
    pages: int = Field(6, ge=2, le=64)
    """Pages that the generator tries on each request."""
    temperature: float = Field(0.05, gt=0)
    """Of the generator's softmax in training, in usual bids per impression. In use it takes the best ad."""
    regret_target: float = Field(0.005, ge=0)
    """The regret, as a share of revenue, above which the Lagrange multiplier rises."""
    regret_penalty: float = Field(100.0, ge=0)
    """Weight of the Lagrangian's quadratic term."""


def take(values: Tensor, index: Tensor) -> Tensor:
    """The entries of (requests, ads, ...) `values` that (requests, n) `index` names."""
    return values[torch.arange(len(values), device=values.device)[:, None], index]


class Evaluator(nn.Module):
    """The factor by which its slot and its neighbours change an ad's own click rate."""

    def __init__(self, slots: int, width: int) -> None:
        super().__init__()
        self.slot = nn.Parameter(torch.zeros(slots))
        self.pair = mlp(2 * FEATURES + 2, [width])

    def forward(self, ads: Batch, page: Tensor) -> Tensor:
        """(requests, slots): click rates, 0 in empty slots."""
        features, category, filled = take(ads["features"], page), take(ads["category"], page), page != EMPTY
        own, other = torch.broadcast_tensors(features[:, :, None], features[:, None])
        alike = (category[:, :, None] == category[:, None]).to(own.dtype)
        order = torch.arange(page.shape[1], device=page.device)
        distance = (order[:, None] - order).to(own.dtype).expand_as(alike)
        effect = self.pair(torch.cat([own, other - own, 3 * alike[..., None], distance[..., None]], -1)).squeeze(-1)
        calibration = self.slot + 0.3 * (effect * (filled[:, None] & (distance != 0))).sum(2)
        return (take(ads["click"], page) * 2 * torch.sigmoid(calibration.float())).clamp(1e-9, 1 - 1e-6) * filled


class Decoded(NamedTuple):
    page: Tensor  # (requests, slots)
    log_probability: Tensor  # (requests,)
    logits: Tensor  # (requests, slots, ads), like the two that follow: gain x worth + bias, or BARRED
    gain: Tensor
    bias: Tensor


class Generator(nn.Module):
    """A set encoder that sees no bids, and a recurrent decoder whose logit for an ad rises with its virtual value."""

    def __init__(self, slots: int, width: int, temperature: float) -> None:
        super().__init__()
        self.slots, self.temperature = slots, temperature
        self.embed = mlp(FEATURES, [width], width)
        self.attend = nn.Linear(width, 3 * width)
        self.cell = nn.GRUCell(width + 1, width)
        self.from_state, self.from_page = nn.Linear(width, width), nn.Linear(2, width, bias=False)
        self.head = nn.Linear(width, 2)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)  # training starts from ranking by virtual value

    def encode(self, ads: Batch) -> Tensor:
        hidden = self.embed(ads["features"])
        query, key, value = self.attend(hidden).chunk(3, -1)
        return hidden + torch.softmax(query @ key.mT / key.shape[-1] ** 0.5, -1) @ value

    def forward(self, ads: Batch, hidden: Tensor, explore: bool = False) -> Decoded:
        """Fill the slots in turn. A last option, of logit 0, ends the page."""
        worth, category = ads["worth"], ads["category"]
        state, barred = torch.tanh(hidden.mean(1)), ~ads["bidding"]
        kin = worth.new_zeros(*worth.shape, 2)  # the number and worth of the placed ads of each ad's category
        index, steps = torch.arange(worth.shape[1], device=worth.device), []
        for slot in range(self.slots):
            mixed = torch.relu(hidden + self.from_state(state)[:, None] + self.from_page(kin))
            log_gain, bias = (0.3 * self.head(mixed).float()).unbind(-1)
            gain = torch.exp(torch.tanh(log_gain))
            logits = (gain * worth + bias).masked_fill(barred, BARRED)
            chances = torch.log_softmax(F.pad(logits, (0, 1)) / self.temperature, -1)
            noise = -torch.empty_like(chances).exponential_().log() if explore else 0
            choice = (chances + noise).argmax(-1, keepdim=True)
            ended = choice == len(index)
            chosen = choice.masked_fill(ended, EMPTY)
            steps.append((chosen[:, 0], chances.gather(1, choice)[:, 0], logits, gain, bias))
            if slot + 1 < self.slots:
                barred, placed = barred | ended | (index == choice), take(worth, chosen)
                kin = kin + (category == take(category, chosen))[..., None] * F.pad(placed, (1, 0), value=1)[:, None]
                state = self.cell(torch.cat([take(hidden, chosen)[:, 0], placed], -1), state)
        page, chance, *lines = (torch.stack(part, 1) for part in zip(*steps, strict=True))
        return Decoded(page, chance.sum(1), *lines)


class Cga(MechanismModel):
    kind = "cga"
    settings_type = CgaSettings

    @classmethod
    def describe(cls, data: AuctionData) -> dict[str, Any]:
        return super().describe(data) | {"prior": asdict(Prior.fit(data.train))}

    def __init__(self, settings: CgaSettings, facts: dict[str, Any]) -> None:
        super().__init__(settings, facts)
        slots, self.prior = facts["slots"], Prior(**facts["prior"])
        self.evaluator = Evaluator(slots, settings.width)
        self.generator = Generator(slots, settings.width, settings.temperature)
        self.payment = mlp(FEATURES + 5 * slots + 3, [2 * settings.width] * 2, slots + 2)
        self.multiplier = nn.Parameter(torch.ones(()))

    def ads(self, requests: Requests) -> Batch:
        """`worth` is the virtual value per impression, in the request's usual bids."""
        forecast, unit = self.prior.forecast(requests), requests.level[:, None] / requests.click
        arrays = {
            "category": requests.category,
            "click": requests.click,
            "bidding": requests.bid * requests.click > requests.layout.reserve,
            "forecast": forecast / unit,
            "worth": self.prior.virtual_value(requests.bid, forecast) / unit,
            "bid": requests.bid / unit,
        }
        return {"features": self.features(requests)} | {name: self.tensor(array) for name, array in arrays.items()}

    @torch.no_grad()
    def allocate(self, ads: Batch) -> Batch:
        """The pages, with what the payment net needs for each slot. Of a winner's own bid, it sees only the cap."""
        page, _, logits, gain, bias = self.generator(ads, self.generator.encode(ads))
        winner, slots = page.clamp(min=0)[..., None], page.shape[1]
        best, rivals = logits.scatter(2, winner, BARRED).topk(slots)
        # The worth, then the bid, at which the winner would tie with each of its nearest rivals and with an empty slot.
        worth = (F.pad(best.clamp(min=0), (0, 1)) - bias.gather(2, winner)) / gain.gather(2, winner)
        forecast = take(ads["forecast"], page)[..., None]
        ties = self.tensor(self.prior.bid_for(worth.cpu().numpy(), forecast.cpu().numpy()))
        kinds, rival_kinds = take(ads["category"], page)[..., None], take(ads["category"], rivals.flatten(1))
        clicks = self.evaluator(ads, page)
        parts = (
            take(ads["features"], page),
            4 * (ties - ties[..., :1]),
            ties[..., :1],
            kinds == rival_kinds.view_as(rivals),
            kinds == kinds.mT,
            (rivals[..., None] == page[:, None, None]).any(-1),
            torch.eye(slots, device=page.device).expand(len(page), -1, -1),
            (clicks / take(ads["click"], page))[..., None],
        )
        inputs = torch.cat([part.float() for part in parts], -1)
        return {"page": page, "clicks": clicks, "inputs": inputs, "ties": ties, "cap": take(ads["bid"], page)}

    def price(self, inputs: Tensor, ties: Tensor, cap: Tensor) -> Tensor:
        """In the units of `ads`. No winner pays more than its bid, `cap`."""
        output = self.payment(inputs).float()
        blend = (torch.softmax(output[..., 1:], -1) * ties).sum(-1)
        return torch.minimum(blend * torch.exp(0.2 * torch.tanh(output[..., 0])), cap)

    def mechanism(self) -> Generative:
        return Generative(self)

    @torch.no_grad()
    def sample(self, data: AuctionData, rng: np.random.Generator) -> Batch:
        requests = data.batch(self.settings.batch_size, rng)
        score = requests.bid * requests.click * rng.lognormal(0, LOG_NOISE, requests.bid.shape)
        page = rank(requests, score, "gsp")[0]
        page[:, 1:][np.logical_or.accumulate(rng.random(page[:, 1:].shape) < LOG_CUT, 1)] = EMPTY
        clicked = rng.binomial(self.settings.views, requests.clicks(page)) / self.settings.views
        logged = {"page": self.tensor(page), "clicked": self.tensor(clicked)}
        return self.ads(requests) | logged | self._misreports(requests[: len(requests) // 2], rng)

    def _misreports(self, requests: Requests, rng: np.random.Generator) -> Batch:
        """One likely winner of each request bids its value, then lies. Tensors are (requests, 1 + lies, ...)."""
        count, rows = len(requests), np.arange(len(requests))
        places = rng.integers(min(requests.layout.slots + 2, requests.ads), size=count)
        liar = np.argsort(-requests.bid * requests.click)[rows, places]
        factors = np.insert(rng.uniform(MISREPORTS[:-1], MISREPORTS[1:], (count, len(MISREPORTS) - 1)), 0, 1, 1)
        repeated, liar = requests[rows.repeat(factors.shape[1])], liar.repeat(factors.shape[1])
        repeated.bid[np.arange(len(liar)), liar] *= factors.ravel()
        ads, who = self.ads(repeated), self.tensor(liar)[:, None]
        found = self.allocate(ads)
        mine = found["page"] == who
        slot = mine.long().argmax(1, keepdim=True)
        own = {name: take(found[name], slot)[:, 0] for name in ("inputs", "ties", "cap")}
        own["exposure"] = (found["clicks"] * mine).sum(1) / take(ads["click"], who)[:, 0]
        own["value"] = take(ads["bid"], who)[:, 0] / self.tensor(factors.ravel())
        return {name: tensor.unflatten(0, factors.shape) for name, tensor in own.items()}

    def forward(self, batch: Batch) -> Losses:
        settings = self.settings
        rates, clicked, filled = self.evaluator(batch, batch["page"]), batch["clicked"], batch["page"] != EMPTY
        entropy = -(clicked * rates.clamp(min=1e-9).log() + (1 - clicked) * torch.log1p(-rates))

        names = "features", "category", "click", "bidding", "worth"
        ads = {name: batch[name].repeat_interleave(settings.pages, 0) for name in names}
        tried = self.generator(ads, self.generator.encode(batch).repeat_interleave(settings.pages, 0), explore=True)
        with torch.no_grad():
            welfare = (self.evaluator(ads, tried.page) * take(ads["worth"] / ads["click"], tried.page)).sum(1)
            welfare = welfare.view(-1, settings.pages)
            advantage = (welfare - welfare.mean(1, keepdim=True)).flatten()

        paid = batch["exposure"] * self.price(batch["inputs"], batch["ties"], batch["cap"])
        utility = batch["exposure"] * batch["value"] - paid
        size = paid[:, 0].mean().detach().clamp(min=1e-3)
        revenue, regret = paid[:, 0].mean() / size, (utility.amax(1) - utility[:, 0]).mean() / size
        return {
            "evaluator": (entropy * filled).mean(),
            "generator": -(advantage * tried.log_probability).mean(),
            "payment": self.multiplier.detach() * regret + settings.regret_penalty / 2 * regret.square() - revenue,
            "multiplier": self.multiplier * (settings.regret_target - regret.detach()),
        }

    def parameter_groups(self) -> list[dict[str, Any]]:
        nets = [parameter for parameter in self.parameters() if parameter is not self.multiplier]
        return [{"params": nets}, {"params": [self.multiplier], "lr": MULTIPLIER_RATE, "weight_decay": 0.0}]

    def after_update(self) -> None:
        self.multiplier.clamp_(min=0)

    def diagnostics(self, data: AuctionData, rng: np.random.Generator) -> dict[str, float | np.ndarray]:
        return {"mechanism/multiplier": self.multiplier.item()}

    def validate(self, data: AuctionData, split: str = "validation") -> dict[str, float]:
        requests, mechanism = data.held_out(split), self.mechanism()
        outcome = mechanism.run(requests)
        found = self.against_gsp(requests, metrics.means(requests, outcome))
        probed = metrics.incentives(mechanism, requests.thinned(REGRET_REQUESTS))
        found |= {name: float(values.mean()) for name, values in probed.items()}
        with torch.no_grad():
            predicted = self.evaluator(self.ads(requests), self.tensor(outcome.page)).cpu().numpy()
        true = requests.clicks(outcome.page)
        return found | {
            "objective": (found["rpm"] - REGRET_COST * found["regret"]) / metrics.baseline(requests)["rpm"],
            "click_error": float(np.abs(predicted - true).sum() / max(true.sum(), 1e-9)),
        }


@dataclass
class Generative(Mechanism):
    model: Cga

    @torch.no_grad()
    def run(self, requests: Requests) -> Outcome:
        if requests.layout.slots != self.model.facts["slots"]:
            raise BidrayError(
                f"this CGA was trained for {self.model.facts['slots']} slots, not {requests.layout.slots}"
            )
        pages, shares = [], []
        for chunk in chunks(requests):
            found = self.model.allocate(self.model.ads(chunk))
            pages.append(found["page"])
            shares.append(self.model.price(found["inputs"], found["ties"], found["cap"]) / found["cap"].clamp(min=1e-9))
        page, share = (torch.cat(parts).cpu().numpy() for parts in (pages, shares))
        shown = requests.on(page)
        return Outcome(page, (shown.bid * share).clip(requests.layout.reserve / shown.click) * (page != EMPTY))
