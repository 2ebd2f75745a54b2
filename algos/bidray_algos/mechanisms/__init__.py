"""Learned auctions, trained like any other `Model`."""
