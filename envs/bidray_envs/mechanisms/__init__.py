"""Auctions that sell clicks: the requests of a simulated market, a click model, rules that need no net, and metrics."""
