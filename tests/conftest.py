import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["BIDRAY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def auctionnet():
    """AuctionNet's own files, which are not ours to ship."""
    folder = Path(__file__).parents[2] / "shared" / "data" / "auctionnet"
    if not folder.is_dir():
        pytest.skip("AuctionNet's reference files are not beside the project")
    return folder


@pytest.fixture(scope="session")
def cli():
    """Run the real command. With --json, return the parsed output; otherwise the finished process."""

    def run(*words, status=0, **options):
        command = [sys.executable, "-m", "bidray", *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout) if "--json" in words and status == 0 else done

    return run


@pytest.fixture(scope="session")
def make_dataset(tmp_path_factory):
    """Simulate a dataset in this process, without Ray, and return its folder."""
    from bidray_envs import dataset
    from bidray_envs.market import load_market, plan_parts, simulate_part
    from bidray_envs.storage import Location

    def make(days=10, seed=0, curves=True, impressions=False, market="sparse", **settings):
        folder = tmp_path_factory.mktemp("dataset")
        market, root = load_market(market, settings), Location.of(folder)
        tables = {"curves": curves, "impressions": impressions}
        parts = [simulate_part(market, seed, part, root, **tables) for part in plan_parts(market, days)]
        manifest = dataset.Manifest(
            origin="simulated",
            settings=market.model_dump(mode="json"),
            seed=seed,
            ticks=market.ticks,
            has_curves=curves,
            has_impressions=impressions,
        )
        dataset.finish(root, manifest, parts)
        return folder

    return make


@pytest.fixture(scope="session")
def small_dataset(make_dataset):
    """20 days of 16 advertisers and 12 ticks, with curves."""
    return make_dataset(days=20, volume=12_000, advertisers=16, ticks=12)
