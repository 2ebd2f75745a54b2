"""Logs in and out: reading users' files, repairing and adding them up, and writing AuctionNet's formats."""
