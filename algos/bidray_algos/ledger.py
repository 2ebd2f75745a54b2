"""What a campaign's ledger is worth: the budget left, the spend and the conversions so far.

A bid changes the rest of the day through the ledger alone, and what a tick brings does not depend on the ledger until
the budget runs out. So a logged tick can be booked on any ledger, and two ledgers compared under the same luck.

A ledger is (..., 3): left, spent and won. Money is a share of the budget, and conversions a share of what the budget
buys at the target, so a campaign is within its target while spent <= won.
"""

import torch
from torch import Tensor, nn

from bidray_algos.scaler import Scaler
from bidray_envs.features import COLUMN
from bidray_envs.score import score

_LEDGER_INPUTS = {"budget_pace", "cpa", "observed_cpa", "budget_left", "slack", "slack_of_rest", "won"}
_OWN_INPUTS = {
    *("last_cpa", "last_pace", "last_multiplier", "bid", "recent_bid", "yield", "recent_yield", "win_rate"),
    *("recent_win_rate", "observed_yield", "recent_observed_yield"),
}
_SHIFT = 0.15, 0.06  # deviations of a shift of the budget left, and of spend and conversions, over the budget left
_LEAST_SHIFTED = 0.012  # spend and conversions are shifted even when nothing is left
_MAX_STRETCH = 2.0  # of a tick that the logged budget cut short
_TINY = 1e-9


def shifted(ledger: Tensor, noise: Tensor) -> Tensor:
    """A ledger nearby, for standard normal `noise` of the same shape."""
    left = ledger[..., :1]
    size = torch.cat([_SHIFT[0] * left, *[_SHIFT[1] * (left + _LEAST_SHIFTED)] * 2], -1)
    return (ledger + size * noise).abs()


def observed_with(observation: Tensor, change: Tensor, unit: Tensor) -> Tensor:
    """The observation, had its ledger differed by `change`."""
    raw = dict(zip(COLUMN, observation.unbind(-1), strict=True))
    left, spent, won = (change * raw["budget"].unsqueeze(-1)).unbind(-1)
    budget = raw["budget"] + left + spent
    raw["budget_left"] = (raw["budget"] * raw["budget_left"] + left) / budget
    raw["budget"], raw["spend"] = budget, raw["spend"] + spent
    for counted in ("expected", "conversions"):
        raw[counted] = (raw[counted] + won / unit).clamp(min=0)
    raw["slack"] = (raw["target"] > 0) * (raw["target"] * raw["expected"] - raw["spend"]) / budget
    return torch.stack(list(raw.values()), -1)


def book(ledgers: Tensor, paid: Tensor, gained: Tensor, ran_out: Tensor) -> Tensor:
    """(copies, batch, 3) ledgers after a tick that was logged on the first. Each gets the part that it can pay for."""
    left = ledgers[..., 0]
    stretched = (left / left[0].clamp(min=_TINY)).clamp(max=_MAX_STRETCH)
    share = torch.where(ran_out > 0, stretched, (left / paid.clamp(min=_TINY)).clamp(max=1))
    return (ledgers + share.unsqueeze(-1) * torch.stack([-paid, paid, gained], -1)).clamp(min=0)


class Outlook(nn.Module):
    """The day's final score from a ledger. It is exact when the day or the budget is over.

    Otherwise only differences between ledgers in one state are trained, and only they mean anything.
    """

    context: Tensor
    own: Tensor
    rest: Tensor

    def __init__(self, scaler: Scaler, width: int, exponent: float) -> None:
        super().__init__()
        self.ticks, self.exponent = scaler.ticks, exponent
        context = [index for index, name in enumerate(scaler.names) if name not in _LEDGER_INPUTS]
        self.register_buffer("context", torch.tensor(context), persistent=False)
        self.register_buffer("own", torch.tensor([name in _OWN_INPUTS for name in scaler.names]), persistent=False)
        self.register_buffer("rest", scaler.traffic[:, 4] / scaler.traffic[0, 4], persistent=False)
        self.of_context, self.of_ledger = nn.Linear(len(context), width), nn.Linear(7, width, bias=False)
        self.net = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 3))  # smooth slopes

    def forward(self, features: Tensor, earlier: Tensor, tick: Tensor, capped: Tensor, ledgers: Tensor) -> Tensor:
        """(copies, batch, 3) ledgers before `tick` give (copies, batch). `capped` is 1 with a target, and otherwise 0.

        Inputs that the campaign's own bids move are read from `earlier`, the features of the tick before, so that
        the last bid shows in the ledger alone.
        """
        left, spent, won = ledgers.unbind(-1)
        rest, slack = self.rest[tick], capped * (won - spent)
        inputs = [
            *(3 * left - 1, 3 * won - 1, 8 * slack, (left + 0.012).log() / 2 + 0.75),
            *(2 * ((left + 0.006) / (rest + 0.006)).log(), (2 * slack / (left + 0.03)).asinh()),
            (3 * slack / (rest + 0.03)).asinh(),
        ]
        context = torch.where(self.own, earlier, features).index_select(-1, self.context)
        with torch.autocast("cuda", enabled=False):  # bf16 would round the differences away
            hidden = self.of_context(context) + self.of_ledger(torch.stack(inputs, -1))
            rate, fading, slack_worth = self.net(hidden).unbind(-1)
        now = score(won, spent, capped, self.exponent)
        settled = (-16 * left * fading.clamp(max=5).exp()).exp()  # how far today's penalty is the final one
        spendable = left * rest / (left / 2 + rest + _TINY)
        ahead = won + settled * (now - won) + (1 - settled) * 0.3 * slack_worth * slack + spendable * (1 + rate)
        return torch.where(tick < self.ticks, ahead, now)
