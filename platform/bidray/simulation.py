"""`simulate`: days of a market, cut into parts that simulator actors write straight to storage."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from os import PathLike
from typing import Any

from bidray import actors, cluster, console, runs
from bidray.plugin_sources import read_source
from bidray_envs import dataset
from bidray_envs.bidders import Bidder
from bidray_envs.dataset import PLANNED_DAYS, Dataset, Manifest, Part
from bidray_envs.errors import BidrayError
from bidray_envs.limits import MAX_DAYS, MAX_LOGGED_ROWS
from bidray_envs.market import Market, load_market, plan_parts, simulate_part
from bidray_envs.market.simulate import day_seconds
from bidray_envs.plugins import is_plugin
from bidray_envs.settings import Config, layered
from bidray_envs.storage import Location
from bidray_envs.streams import check_seed

IMPRESSIONS_COST = 100


def simulate(
    market: str | PathLike[str] | Market = "sparse",
    *,
    days: int,
    out: str | PathLike[str],
    seed: int = 0,
    workers: int | None = None,
    curves: bool = True,
    impressions: bool = False,
    resume: bool = False,
    address: str | None = None,
    seats: Sequence[str | PathLike[str]] = (),
    config: Config = None,
    **settings: Any,
) -> dict[str, Any]:
    """Simulate `days` days into the dataset `out`, and return its summary.

    `market` is a preset or a file; `config` and then `settings` change it. Each policy in `seats` takes one seat.
    The content depends on the market, the seats and the seed, and never on `workers` or on interruptions.
    """
    if not isinstance(days, Integral) or not 1 <= days <= MAX_DAYS:
        raise BidrayError(f"--days must be between 1 and {MAX_DAYS:,}, got {days!r}")
    days, seed = int(days), check_seed(seed)
    given = layered(config, settings)
    if not isinstance(impressions, bool) or "impressions" in given:
        raise BidrayError("`impressions` says whether to store them; the number of impressions a day is `volume`")
    actors.check_workers(workers)
    root = Location.of(out)
    chosen = load_market(market, given)
    if impressions and chosen.volume * chosen.advertisers > MAX_LOGGED_ROWS * chosen.ticks:
        raise BidrayError(f"--impressions stores at most {MAX_LOGGED_ROWS:,} rows a tick; lower volume or leave it out")
    if curves and chosen.pricing != "gsp":
        console.note(
            f"no response curves are stored: replay holds for gsp pricing, and this market has {chosen.pricing}"
        )
        curves = False
    names = [str(seat) for seat in seats]
    guests = []
    if names:
        from bidray.policies import guest

        guests = [guest(name, chosen) for name in names]
    manifest = Manifest(
        origin="simulated",
        settings=chosen.model_dump(mode="json"),
        seed=seed,
        seats=[os.path.basename(name) if is_plugin(name) else name for name in names],  # a job moves plugin files
        seat_hashes=list(map(_hash_policy, names, guests, strict=True)),
        ticks=chosen.ticks,
        has_curves=curves,
        has_impressions=impressions,
    )
    plan = plan_parts(chosen, days)
    with runs.resumable(root, dataset.MANIFEST, resume):
        if _is_finished(root, manifest, days):
            console.note(f"{root} is already finished")
            return Dataset.open(root).summary()
        parts = _intact_parts(root, plan)
        missing = [block for block in plan if block.start not in parts]
        work = partial(simulate_part, chosen, seed, root=root, curves=curves, impressions=impressions, guests=guests)
        left = sum(map(len, missing))
        # What a guest costs is unknown, and stored impressions cost far more than their auctions.
        seconds = math.inf if guests else left * day_seconds(chosen) * (IMPRESSIONS_COST if impressions else 1)
        with _nothing_left_if_refused(root), actors.spreading(len(missing), seconds, workers, address) as spread:
            cluster.require_visible(root)
            dataset.write_manifest(root, manifest)
            (root / PLANNED_DAYS).write_json(days)
            with console.progress("simulating days", days, done=days - left) as advance:
                for block, part in spread(work, missing):
                    parts[block.start] = part
                    advance(len(block))
        root.remove_drafts()
        return dataset.finish(root, manifest, parts.values()).summary()


def _hash_policy(name: str, bidder: Bidder) -> str:
    """Of a plugin's source, or a trained policy's weights. A baseline's name identifies it."""
    if source := read_source(name):
        return source.hash
    digest = hashlib.sha256()
    for key, tensor in sorted(getattr(bidder, "state_dict", dict)().items()):
        digest.update(key.encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def _nothing_left_if_refused(root: Location) -> Iterator[None]:
    """A mistake that stops the first part leaves `root` free for the corrected command."""
    fresh = not (root / dataset.MANIFEST).exists()
    try:
        yield
    except BidrayError:
        if fresh and not dataset.finished_parts(root):
            (root / PLANNED_DAYS).remove()
            dataset.remove_part_files(root, "impressions", "trajectories", "curves", "parts")
            (root / dataset.MANIFEST).remove()
        raise


def _is_finished(root: Location, wanted: Manifest, days: int) -> bool:
    """Whether `root` holds all of the wanted dataset. Anything but that, its beginning or nothing is refused."""
    if not (root / dataset.MANIFEST).exists():
        return False
    found = dataset.read_manifest(root)
    if found.complete:
        planned = sum(len(part.days) for part in found.parts)
    else:
        planned = (root / PLANNED_DAYS).read_json() if (root / PLANNED_DAYS).exists() else days
    runs.require_same(root, _recipe(found, planned), _recipe(wanted, days))
    for seat, before, now in zip(found.seats, found.seat_hashes or (), wanted.seat_hashes or (), strict=False):
        if before != now:
            raise BidrayError(
                f"{root} was started with another version of the --seat policy {seat}; "
                "restore that version, or choose another --out"
            )
    return found.complete


def _recipe(manifest: Manifest, days: int) -> dict[str, Any]:
    return {
        "origin": manifest.origin,
        "days": days,
        "seed": manifest.seed,
        "seats": manifest.seats,
        "curves": manifest.has_curves,
        "impressions": manifest.has_impressions,
        **manifest.settings,
    }


def _intact_parts(root: Location, plan: Sequence[range]) -> dict[int, Part]:
    """The planned parts that an earlier command finished, by first day. A crashed machine can lose a file's end."""
    blocks = {block.start: list(block) for block in plan}
    parts = dataset.finished_parts(root)
    sizes = {table: (root / table).listing() for table in {table for part in parts for table in part.sizes}}
    return {
        part.days[0].day: part
        for part in parts
        if [day.day for day in part.days] == blocks.get(part.days[0].day)
        and all(sizes[table].get(f"{part.name}.parquet") == size for table, size in part.sizes.items())
    }
