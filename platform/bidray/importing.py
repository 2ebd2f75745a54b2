"""Turn impression logs or trajectory files into a dataset."""

from collections.abc import Iterable, Mapping
from typing import Any

from bidray import console
from bidray_envs.logs.columns import Vocabulary
from bidray_envs.logs.ingest import ingest
from bidray_envs.logs.inputs import Inputs, Path
from bidray_envs.logs.options import ImportSettings
from bidray_envs.settings import Config, layered
from bidray_envs.storage import Location


def import_logs(
    files: Path | Iterable[Path],
    out: Path,
    *,
    impressions: bool = False,
    columns: Mapping[str, str] | None = None,
    ticks: int | None = None,
    first_tick: int | None = None,
    days: str | Iterable[int] | None = None,
    exclude_days: str | Iterable[int] | None = None,
    revenue: bool = False,
    mixed: bool = False,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    config: Config = None,
) -> dict[str, Any]:
    """Import files, folders or archives into the new dataset `out`. `ImportSettings` describes the options.

    Returns the dataset's summary, with `files`, `repairs`, `notes`, conversions against expectation `by_day`, the
    `agreement` of replay with the log, and `replay_refusal`: why replay cannot price the log, or None.
    """
    flags = {"impressions": impressions, "revenue": revenue, "mixed": mixed}
    options = {"ticks": ticks, "first_tick": first_tick, "days": days, "exclude_days": exclude_days}
    options |= {"encoding": encoding, "decimal": decimal, "date_order": date_order}
    given = {name: True for name, on in flags.items() if on} | {n: v for n, v in options.items() if v is not None}
    base = layered(config, {})
    mapping = ImportSettings.parse(base).columns | dict(columns or {})
    settings = ImportSettings.parse(base, given, {"columns": mapping})
    inputs = Inputs.find(files, Vocabulary(settings.columns), settings)
    with console.progress("Bytes read", inputs.size) as advance:
        return ingest(inputs, Location.of(out), settings, advance)
