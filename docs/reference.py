"""Write the reference pages from the command line, the settings classes and the limits. Run it with `make docs`."""

import inspect
import json
import math
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import typer

import bidray
from bidray.cli import app
from bidray_algos.registry import ALGORITHMS, find_algorithm
from bidray_envs.settings import Settings

MARK = "<!-- Written by `make docs`; edit the source, not this page. -->"
SHARED_BY = 3  # commands with the same option, for it to be described once

COMMANDS = """\
Each command is a Python function that returns what `--json` prints. Settings layer as their [defaults](settings.md),
then `--config FILE`, then `KEY=VALUE`. In Python they are keywords, and `config` may be a mapping. A mistake prints one
line and exits with status 2, or raises `bidray.BidrayError`. An existing `--out` is never overwritten."""

SETTINGS = """\
Give a setting as `key=value`, in a `--config` file or as a Python keyword. Values are YAML, as in `hidden=[64,64]`,
`grounded=false` and `max_step=null`. Unknown keys are refused. A section has its own table and those of the sections
that it names, and lists each default that differs from theirs. [Limits](limits.md) has the bounds on sizes."""

# Sections by title: the class, and a sentence on who takes it. The algorithms follow "Return targets".
BEFORE_ALGORITHMS = {
    "Market": ("bidray_envs.market:Market", "For `simulate` and [market files](market.md); the defaults are `sparse`."),
    "Training": ("bidray_algos.model:TrainSettings", "Of every algorithm."),
    "Bidding": ("bidray_algos.data:BiddingSettings", "Of every algorithm that trains a bidding policy."),
    "Bootstrapping": ("bidray_algos.critics:TdSettings", ""),
    "Transformers": ("bidray_algos.gave:SequenceSettings", ""),
    "Return targets": ("bidray_algos.return_target:TargetSettings", ""),
}
AFTER_ALGORITHMS = {
    "Sweep files": ("bidray.sweeps.spec:Spec", "The keys of a [sweep file](sweeps.md#sweep-files)."),
    "Sweep ranges": ("bidray.sweeps.spec:Dimension", "One entry of `space`."),
    "ASHA": ("bidray.sweeps.spec:Asha", "Under `asha`. Trials are judged only at their validations."),
    "Import": ("bidray_envs.logs.options:ImportSettings", "For `import --config`."),
    "Serving": ("bidray_algos.serving:Limits", "For `load_policy`, `auctionnet_strategy` and `export --format onnx`."),
    "Environments": ("bidray_envs.gym.base:EnvSettings", "Keywords of every [environment](environments.md)."),
    "Replay environment": ("bidray_envs.gym.replay:ReplaySettings", ""),
    "Pacing exploration": ("bidray_envs.pacing.experiments:ExploreSettings", "For `pacing explore`."),
    "Pacing import": ("bidray_envs.pacing.ingest:GainLogSettings", "For `pacing import --config`."),
    "Pacing choice": ("bidray_envs.pacing.choice:Choice", "For `pacing tune`, `estimate`, `ab` and `table`."),
    "Auction requests": ("bidray_envs.mechanisms.draw:AuctionSettings", "For every `mechanism` command."),
    "Auction objective": ("bidray_envs.mechanisms.metrics:Mix", "For `mechanism tune`. Metrics are relative to GSP's."),
    "Auction evaluation": ("bidray.mechanisms.evaluation:EvaluationSettings", "For `mechanism evaluate`."),
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    text = "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
    return text if len(lines) > 2 else ""


def page(title: str, *blocks: str) -> str:
    return "\n\n".join(filter(None, [f"# {title}", MARK, *blocks])) + "\n"


def wrapped(text: str, indent: str = "") -> str:
    """`text`, broken only at plain spaces."""
    lines = textwrap.fill(text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\N{NO-BREAK SPACE}", " ")


def leaves(group: Any, *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, command in group.commands.items():
        yield from leaves(command, *path, name) if hasattr(command, "commands") else [((*path, name), command)]


def spelling(option: Any) -> str:
    if option.param_type_name == "argument":
        return option.metavar or option.name.upper()
    if option.is_flag:
        return "|".join(option.opts + option.secondary_opts)
    kind = {int: "N", float: "X"}.get(option.type_descriptor.annotation, option.name.upper())
    return f"{option.opts[0]} {option.metavar or kind}"


def option_row(option: Any) -> tuple[str, str]:
    default = option.opts[0] if option.default is True else option.default
    stated = "" if default is None or default is False else f" Default: `{default}`."
    return f"`{spelling(option)}`", option.help + stated


def python_call(path: Sequence[str], command: Any) -> str:
    name = ".".join([*path[:-1], command.callback.__name__])
    signature = inspect.signature(resolve_name(f"{bidray.__name__}:{name}"))
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in signature.parameters.values()]
    return f"bidray.{name}{inspect.Signature(bare)}"


def commands() -> str:
    found = dict(leaves(typer.main.get_command(app)))
    uses = Counter(option_row(option) for command in found.values() for option in command.params)
    shared = [row for row, count in uses.items() if count >= SHARED_BY]
    blocks = [COMMANDS, "## Shared options", table(["Option", "Meaning"], shared)]
    for path, command in found.items():
        words = [
            spelling(each) if each.required or each.param_type_name == "argument" else f"[{spelling(each)}]"
            for each in sorted(command.params, key=lambda each: spelling(each).startswith("-- "))
        ]
        usage = " ".join(["bidray", *path, *(word.replace(" ", "\N{NO-BREAK SPACE}") for word in words)])
        own = [row for row in map(option_row, command.params) if row not in shared]
        calls = "\n".join(wrapped(line, "    ") for line in (usage, python_call(path, command)))
        blocks += [f"## `{' '.join(path)}`", command.help, f"```text\n{calls}\n```", table(["Option", "Meaning"], own)]
    return page("Commands", *blocks)


def shown(value: Any) -> str:
    if isinstance(value, tuple | list) and len(value) > 8:
        return f"{len(value)} numbers"
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def number(value: float) -> str:
    return f"1e{math.log10(value):.0f}" if value >= 1e9 and math.log10(value).is_integer() else f"{value:,.12g}"


def values(schema: dict[str, Any]) -> str:
    """What a JSON schema admits."""
    if "anyOf" in schema:
        return ", or ".join(values(each) for each in schema["anyOf"] if each.get("type") != "null")
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    if schema.get("type") == "array":
        most = f"up to {schema['maxItems']:,} " if "items" in schema and "maxItems" in schema else ""
        each = values(schema.get("items") or schema.get("prefixItems", [{}])[0])
        return f"list of {most}{each}" if each else f"list of {most}values"
    if schema.get("type") in ("integer", "number"):
        signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
        bounds = ", ".join(f"{sign} {number(schema[key])}" for key, sign in signs.items() if key in schema)
        if "minimum" in schema and "maximum" in schema:
            bounds = f"{number(schema['minimum'])} to {number(schema['maximum'])}"
        return f"whole {bounds}".strip() if schema["type"] == "integer" else bounds or "number"
    words = {"boolean": "`true`, `false`", "string": "text", "object": "mapping", None: "mapping" if schema else ""}
    return words[schema.get("type")]


def setting_rows(model: type[Settings]) -> dict[str, tuple[str, str, str]]:
    """The default, values and meaning of each setting. One that a subclass redeclares keeps its meaning."""
    schemas, rows = model.model_json_schema()["properties"], {}
    for name, field in model.model_fields.items():
        declared = (getattr(base, "__pydantic_fields__", {}).get(name) for base in model.__mro__)
        meaning = next((each.description for each in declared if each and each.description), "")
        default = "required" if field.is_required() else shown(field.get_default(call_default_factory=True))
        rows[name] = default, values(schemas[name]), " ".join(meaning.split())
    return rows


def settings() -> str:
    def resolved(sections: dict[str, tuple[str, str]]) -> dict[str, tuple[type[Settings], str]]:
        return {title: (resolve_name(home), about) for title, (home, about) in sections.items()}

    algorithms = {f"`{name}`": (find_algorithm(name).settings_type, "") for name in ALGORITHMS}
    sections = resolved(BEFORE_ALGORITHMS) | algorithms | resolved(AFTER_ALGORITHMS)
    titles = {model: title for title, (model, _) in reversed(sections.items())}
    rows = {model: setting_rows(model) for model in titles}

    def link(title: str) -> str:
        return f"[{title}](#{title.strip('`').lower().replace(' ', '-')})".replace(" ", "\N{NO-BREAK SPACE}")

    blocks = [SETTINGS, wrapped(" · ".join(map(link, sections)))]
    for title, (model, about) in sections.items():
        if titles[model] != title:
            blocks += [f"## {title}", f"As {link(titles[model])}.".replace("\N{NO-BREAK SPACE}", " ")]
            continue
        bases, inherited = [base for base in reversed(model.__mro__[1:]) if base in titles], {}
        for base in bases:  # each setting as it stands in the last table that has it
            inherited |= {name: row for name, row in rows[base].items() if inherited.get(name, ())[1:] != row[1:]}
        own = {name: row for name, row in rows[model].items() if inherited.get(name, ())[1:] != row[1:]}
        changed = [
            f"`{name}={row[0]}`" for name, row in rows[model].items() if name not in own and row != inherited[name]
        ]
        if bases:
            about += f" Adds to {', '.join(link(titles[base]) for base in bases)}"
            about += f", with {', '.join(changed)}." if changed else "."
        cells = [(f"`{name}`", *row) for name, row in own.items()]
        blocks += [f"## {title}", wrapped(about.strip()), table(["Setting", "Default", "Values", "Meaning"], cells)]
    return page("Settings", *blocks)


LIMITS = {
    "Days in a dataset": "bidray_envs.limits:MAX_DAYS",
    "Simulated impressions a day": "bidray_envs.limits:MAX_IMPRESSIONS",
    "Advertisers in a day": "bidray_envs.limits:MAX_ADVERTISERS",
    "Ticks in a day": "bidray_envs.limits:MAX_TICKS",
    "Advertisers x ticks": "bidray_envs.limits:MAX_DAY_STEPS",
    "Slots": "bidray_envs.limits:MAX_SLOTS",
    "An amount of money or value": "bidray_envs.limits:MAX_AMOUNT",
    "`simulate --impressions`: impressions a day x advertisers / ticks": "bidray_envs.limits:MAX_LOGGED_ROWS",
    "Bytes in a config, market or sweep file, or in one `key=value`": "bidray_envs.limits:MAX_CONFIG_BYTES",
    "Levels of nesting in them. YAML aliases are refused": "bidray_envs.limits:MAX_CONFIG_DEPTH",
    "Import: levels of folders": "bidray_envs.logs.sources:MAX_FOLDER_DEPTH",
    "Import: bytes in a line": "bidray_envs.logs.text:MAX_LINE_BYTES",
    "Import: lines above the header": "bidray_envs.logs.text:MAX_TITLE_LINES",
    "Sweeps: trials": "bidray.sweeps.spec:MAX_TRIALS",
    "Sweeps: seeds of a trial": "bidray.sweeps.spec:MAX_SEEDS",
    "Leaderboards: seeds": "bidray.leaderboards:MAX_SEEDS",
    "Reports: paths": "bidray.reports:MAX_PATHS",
    "Environments: `num_envs`": "bidray_envs.gym.base:MAX_ENVS",
    "`Market-v0`: `num_envs` x advertisers": "bidray_envs.gym.market:MAX_SEATS",
    "`Market-v0`: `num_envs` x advertisers x ticks": "bidray_envs.gym.market:MAX_STEPS",
    "Pacing: campaign-days in a log or simulation": "bidray_envs.pacing.campaigns:MAX_CAMPAIGN_DAYS",
    "Pacing: days of one imported campaign": "bidray_envs.pacing.ingest:MAX_AGE",
    "Auctions: `requests` x the largest of advertisers, `candidates` x a split's days, and `candidates`²": (
        "bidray_envs.mechanisms.draw:MAX_DRAWS"
    ),
    "Auctions: pages that `optimal` and `page-vcg` try for a request": "bidray_envs.mechanisms.optimal:MAX_PAGES",
    "Frontiers: weights x seeds": "bidray.mechanisms.tuning:MAX_RUNS",
}


def limits() -> str:
    about = """\
Input past a limit is refused before the work starts or, in an import, at the row that passes it. A command then prints
one line and exits with status 2, and Python raises `bidray.BidrayError`. Each [setting](settings.md) has bounds too."""
    return page("Limits", about, table(["What", "At most"], [(k, number(resolve_name(v))) for k, v in LIMITS.items()]))


def pages() -> dict[str, str]:
    return {"commands.md": commands(), "settings.md": settings(), "limits.md": limits()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
