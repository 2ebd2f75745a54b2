"""The live market as a PettingZoo parallel environment, with an agent in every seat."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box

from bidray_envs.errors import BidrayError, unknown
from bidray_envs.extras import require
from bidray_envs.features import Campaigns, Tick
from bidray_envs.gym.base import BiddingVectorEnv, Info, chosen, one_info, pop_make_options, spaces
from bidray_envs.gym.market import MarketName, configure
from bidray_envs.limits import MAX_DAYS
from bidray_envs.market import LiveDays

require("pettingzoo", "pettingzoo")
from pettingzoo import ParallelEnv  # noqa: E402


class _AllSeats(BiddingVectorEnv):
    options = ("seed", "day")

    def __init__(self, market: MarketName, settings: dict[str, Any]) -> None:
        make_options = pop_make_options(settings)
        self.market, parsed, usual = configure(market, settings)
        super().__init__(self.market.advertisers, parsed, usual, make_options)

    def _begin(self, **options: Any) -> tuple[Campaigns, Info]:
        given = {"seed": self.np_random.integers(1 << 63), "day": 0} | options
        seed, day = chosen("seed", given["seed"], 1, 1 << 63).item(), chosen("day", given["day"], 1, MAX_DAYS).item()
        self._live = LiveDays(self.market, seed, [day], budget_scale=self.settings.budget_scale)
        return self._live.campaigns, {"seed": np.full(self.num_envs, seed), "day": np.full(self.num_envs, day)}

    def _observe(self) -> np.ndarray:
        return self._live.observe()

    def _bid(self, multipliers: np.ndarray) -> Tick:
        return self._live.step(multipliers)


class MarketParallelEnv(ParallelEnv):
    """Agents `advertiser_0` and up observe, act and are rewarded as in `bidray/Market-v0`, and all stay to the end."""

    metadata = {"name": "bidray_market_v0", "render_modes": []}  # noqa: RUF012
    render_mode = None

    def __init__(self, market: MarketName = "sparse", **settings: Any) -> None:
        self._seats = _AllSeats(market, settings)
        self.possible_agents = [f"advertiser_{seat}" for seat in range(self._seats.num_envs)]
        self.agents: list[str] = []
        self._spaces = {agent: spaces(self._seats.settings.raw) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> Box:
        return self._spaces[agent][0]

    def action_space(self, agent: str) -> Box:
        return self._spaces[agent][1]

    def reset(self, seed: int | None = None, options: Info | None = None) -> tuple[Info, Info]:
        # PettingZoo asks that options meant for others be ignored.
        known = {name: value for name, value in (options or {}).items() if name in self._seats.options}
        observations, info = self._seats.reset(seed=seed, options=known)
        self.agents = list(self.possible_agents)
        return self._by_agent(observations), self._infos(info)

    def step(self, actions: Info) -> tuple[Info, Info, Info, Info, Info]:
        if not self.agents:
            raise BidrayError("no day is in progress; call reset()")
        for agent in actions.keys() ^ self._spaces.keys():
            if agent in actions:
                raise unknown("agent", str(agent), self.agents)
            raise BidrayError(f"step() takes an action for every agent, and {agent} has none")
        result = self._seats.step(np.concatenate([np.ravel(actions[agent]) for agent in self.agents]))
        observations, *numbers, info = result
        rewards, terminated, truncated = (self._by_agent(np.ravel(column).tolist()) for column in numbers)
        if not self._seats.ticks_left:
            self.agents = []
        return self._by_agent(observations), rewards, terminated, truncated, self._infos(info)

    def _by_agent(self, rows: Any) -> Info:
        return dict(zip(self.possible_agents, rows, strict=True))

    def _infos(self, info: Info) -> Info:
        return self._by_agent(one_info(info, seat) for seat in range(self._seats.num_envs))


parallel_env = MarketParallelEnv
