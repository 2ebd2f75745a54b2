"""The auction market: settings, daily draws, the auction kernel, the logging population and whole days."""

from bidray_envs.market.config import Market, load_market
from bidray_envs.market.live import LiveDays
from bidray_envs.market.simulate import plan_parts, simulate_days, simulate_part

__all__ = ["LiveDays", "Market", "load_market", "plan_parts", "simulate_days", "simulate_part"]
