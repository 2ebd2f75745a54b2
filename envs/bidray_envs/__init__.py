"""The market, datasets and replay. Needs neither torch nor Ray."""
