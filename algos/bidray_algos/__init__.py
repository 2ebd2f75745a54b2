"""Offline bidding algorithms and the policies they produce. Only `rllib` needs Ray."""
