"""Briefly trained policies, without Ray."""

from functools import cache

from bidray_algos.model import Source
from bidray_algos.registry import find_algorithm
from bidray_algos.update import Updater, build_model
from bidray_envs.storage import Location


@cache
def trained(algorithm, data, **settings):
    """The folder of a policy trained on `data`, which it is kept beside."""
    kind = find_algorithm(algorithm)
    parsed = kind.settings_type.parse({"updates": 30}, settings)
    opened = kind.open_data(parsed, Source(str(data)))
    model = build_model(kind, parsed, kind.describe(opened), 0)
    Updater(model, 0).run(opened, parsed.updates)
    folder = data.with_name("-".join([data.name, algorithm, *map(str, settings.values())]))
    model.export(Location.of(folder), {"algorithm": algorithm})
    return folder
