import html
import json
import os
import re
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bidray
from bidray import actors, cluster, events, policies, runs
from bidray.reports import conduct, figures, judging, learning
from bidray.sweeps.record import new_trial
from bidray.sweeps.spec import Dimension
from bidray_envs.errors import BidrayError
from bidray_envs.formats import SWEEP
from bidray_envs.storage import Location

HOSTILE = "<img src=x onerror=y()>&lt;%{x}"
BREAKOUT = "</script><b>x</b><!--<script>"
TINY = {"updates": 8, "validations": 2}


@pytest.fixture(scope="module")
def board(small_dataset, tmp_path_factory):
    """GAVE on two seeds, and pid. The runs are made in this process, which saves starting Ray."""
    root = tmp_path_factory.mktemp("board")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "connect", nullcontext)
        patch.setattr(cluster, "require_visible", lambda *_: None)
        patch.setattr(actors, "spread", lambda function, tasks, **_: map(function, tasks))
        patch.setattr(policies, "BASELINES", ("pid",))
        bidray.leaderboard("gave", small_dataset, root, seeds=2, budget=[0.5, 1], seats=1, **TINY)
    return root


@pytest.fixture(scope="module")
def sweep(board, tmp_path_factory):
    root = tmp_path_factory.mktemp("sweeps") / "search"
    shutil.copytree(board / "runs/gave/1", root / "trials/001/seed-0")
    shutil.copytree(board / "runs/gave/1/policy", root / "policy")
    space = {"alpha_r": {"low": 1, "high": 1000, "log": True}, "<i>mode</i>": [BREAKOUT, None]}
    results = [(1, None, "finished", 0.5), (10, BREAKOUT, "finished", 0.75), (100, None, "stopped", 0.875)]
    trials = [
        new_trial(f"trials/{number:03d}", dict(zip(space, values, strict=True)), [0, 1])
        | {"trial": number, "status": status, "score": score, "scores": score and [score - 0.125, score + 0.125]}
        for number, (*values, status, score) in enumerate([*results, (1000, None, "diverged", None)])
    ]
    arm = {"scores": [0.5, None], "mean": 0.5, "interval": None}
    record = runs.read_run(board / "runs/gave/1") | {
        "spec": {"space": {key: Dimension.model_validate(d).model_dump() for key, d in space.items()}}
        | {"seeds": 2, "search": "grid", "retrain": 2, "asha": None},
        "retrained": [],
        "trials": trials,
        "best": {"trial": 1, "score": 0.75, "config": {}, "run": "trials/001/seed-0", "run_score": 0.75},
        "importance": None,
        "test": {"seeds": [2, 3], "winner": arm, "defaults": arm, "gain": arm},
        "notes": [BREAKOUT],
    }
    SWEEP.write(Location.of(root), record)
    return root


@pytest.fixture(scope="module")
def full(board, sweep, small_dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    shutil.copytree(board / "runs/gave/1", folder / HOSTILE)
    return bidray.report([board, sweep, folder / HOSTILE, "fixed:1.2"], small_dataset, folder / "report.html")


def charts(answer):
    """The first figure of each title."""
    pattern = r'<figcaption><b>([^<]*)</b><p>[^<]*</p></figcaption>\s*<div class="chart".*\s*<script[^>]*>(.*)</script>'
    found = re.findall(pattern, Path(answer["path"]).read_text().partition("</section>\n<script>")[0])
    assert len(found) == answer["charts"]
    return {html.unescape(title): json.loads(figure) for title, figure in reversed(found)}


def traces(answer, title):
    return {trace["name"]: trace for trace in charts(answer)[title]["data"]}


def test_charts_hold_the_figures_of_evaluate(full, board, small_dataset):
    named = [board / "runs/gave/0", board / "runs/gave/1", "fixed:1.2"]
    rows = bidray.evaluate(named, small_dataset, against="pid", budget=[0.5, 1])["results"]
    shares, leads = traces(full, "Share of optimum"), traces(full, "Paired difference from pid")
    for name, half, whole in zip(["gave", "fixed:1.2"], rows[::2], rows[1::2], strict=False):
        for trace, value, (low, high) in (
            (shares[name], whole["share_of_optimum"], whole["interval"]),
            (leads[name], whole["paired"]["difference"], whole["paired"]["interval"]),
        ):
            shown = [*trace["x"], *trace["error_x"]["arrayminus"], *trace["error_x"]["array"]]
            assert shown == pytest.approx([value, value - low, high - value], rel=1e-4)
        by_budget = traces(full, "Expected score against budget")[name]
        assert by_budget["y"] == pytest.approx([half["expected_score"], whole["expected_score"]], rel=1e-4)
    assert traces(full, "Pacing")["fixed:1.2"]["y"][-1] == pytest.approx(rows[3]["budget_use"], rel=1e-4)
    assert [row["policy"] for row in full["results"]] == [html.unescape(name) for name in shares]
    assert [trace["x"] for trace in shares.values()] == sorted((trace["x"] for trace in shares.values()), reverse=True)
    json.dumps(full, allow_nan=False)


def test_a_policy_keeps_its_colour(full):
    colours = {}
    for title in "Share of optimum", "Expected score", "Pacing", "Validation share of optimum by updates":
        for name, trace in traces(full, title).items():
            assert colours.setdefault(name, trace["marker"]["color"]) == trace["marker"]["color"]
    assert len(set(colours.values())) == len(colours) == 6


def test_pacing_and_multipliers_by_a_worked_example():
    assert conduct.spent_share(np.array([[1, 3], [0, 5]]), np.array([4, 10])).tolist() == [0, 0.125, 0.75]
    ratios = conduct.against_optimum(np.array([[2.0, 0], [3, 12], [5, 5]]), np.array([4.0, 6, 0]))
    assert ratios.tolist() == [[0.5, None], [0.5, 2], [None, None]]


def test_a_sweep_shows_each_setting(full):
    shown = traces(full, "alpha_r")
    points = {name: (trace["x"], trace["y"]) for name, trace in shown.items()}
    assert points == {"best": ([10], [0.75]), "finished": ([1], [0.5]), "cut short": ([100], [0.875])}
    assert traces(full, "<i>mode</i>")["best"]["x"] == [0]


def test_histograms_are_read_back_unless_damaged(tmp_path):
    values, run = np.random.default_rng(0).normal(size=500), {"path": tmp_path}
    events.write_series(Location.of(tmp_path / runs.EVENTS), 7, {"a": values, "b": 1.0})
    (tag, (edges, counts)), *others = learning.read_histograms(run, 7).items()
    expected = np.histogram(values, events.BINS)
    assert (tag, others, counts.tolist(), edges.tolist()) == ("a", [], expected[0].tolist(), expected[1][1:].tolist())
    (file,) = (tmp_path / runs.EVENTS).iterdir()
    file.write_bytes(file.read_bytes()[:-50])
    assert learning.read_histograms(run, 7) == learning.read_histograms(run, 8) == {}


def test_stored_rows_serve_only_the_data_they_were_judged_on(board, small_dataset, make_dataset, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(judging, "evaluate", lambda named, **how: asked.append(named) or bidray.evaluate(named, **how))
    same = bidray.report([board, "pid", board / "runs/gave/0"], small_dataset, tmp_path / "a.html", baseline="gave")
    assert asked == ["fixed:1"] and "Live market" in same["sections"]
    assert {row["policy"]: "paired" in row for row in same["results"]} == {"gave": False, "pid": True}

    other = make_dataset(days=3, seed=1, volume=12_000, advertisers=16, ticks=12)
    again = bidray.report(board, other, tmp_path / "b.html")
    assert "Live market" not in again["sections"] and "judged again" in again["notes"][0]
    assert {row["policy"]: (len(row["runs"]), row["episodes"]) for row in again["results"]} == {
        "gave": (2, 16),
        "pid": (1, 16),
    }


def test_seeds_share_a_row(board, small_dataset, tmp_path):
    seeds = [board / "runs/gave/0", board / "runs/gave/1"]
    answer = bidray.report(seeds, small_dataset, tmp_path / "report.html", baseline=seeds[1], budget=1)
    assert [(row["policy"], len(row["runs"])) for row in answer["results"]] == [("gave/0 (+1 seed)", 2)]
    assert len(charts(answer)["Validation share of optimum by updates"]["data"]) == 2


def test_without_curves_no_lift_is_claimed(board, make_dataset, tmp_path):
    bare = make_dataset(days=3, curves=False, volume=12_000, advertisers=16, ticks=12)
    answer = bidray.report(board / "runs/gave/0", bare, tmp_path / "report.html")
    assert answer["results"] == []
    assert answer["sections"] == ["Against the log", "CPA", "Training", "GAVE's exploration"]


def test_an_auction_gets_its_own_metrics(small_dataset, tmp_path):
    run = bidray.train("deep-gsp", small_dataset, tmp_path / "pid", requests=10, updates=2, validations=1)
    answer = bidray.report(run["path"], small_dataset, tmp_path / "report.html")
    assert answer["sections"] == ["Gain tuners and auctions", "Training"]
    assert f"<td>{run['best']['metrics']['rpm']:.4g}</td>" in Path(answer["path"]).read_text()
    mixed = bidray.report([run["path"], "fixed:1"], small_dataset, tmp_path / "mixed.html", budget=1)
    assert len(mixed["results"]) == 2 and "Gain tuners and auctions" in mixed["sections"]
    with pytest.raises(BidrayError, match="not a bidding policy"):
        bidray.report("pid", small_dataset, tmp_path / "none.html", baseline=run["path"])


def test_mistakes_write_nothing(small_dataset, tmp_path):
    for paths, options, message in (
        ([], {}, "between 1 and 200"),
        (tmp_path / "absent", {}, "nothing to report on"),
        (small_dataset, {}, "nothing to report on"),
        ("pid", {"baseline": "absent"}, "nothing to report on"),
        ("pid", {"budget": "0"}, "cannot read the budgets"),
    ):
        with pytest.raises(BidrayError, match=message):
            bidray.report(paths, small_dataset, tmp_path / "report.html", **options)
    assert not list(tmp_path.iterdir())


def test_the_command_never_overwrites(cli, small_dataset, tmp_path):
    out = tmp_path / "report.html"
    answer = cli("report", "fixed:1", "--data", small_dataset, "--out", out, "--baseline", "fixed:2", "--json")
    assert {row["policy"] for row in answer["results"]} == {"fixed:1", "fixed:2"}
    with pytest.raises(BidrayError, match="already exists"):
        bidray.report("pid", small_dataset, out)
    assert out.stat().st_size == answer["bytes"]


@given(st.text("<>&/;#%{}ablt", max_size=figures.MAX_LABEL))
def test_labels_hold_no_markup(text):
    shown = figures.label(text)
    assert html.unescape(shown) == text and "<" not in shown and "%{" not in shown


WATCH = """<script>
const trouble = [];
addEventListener("securitypolicyviolation", (event) => trouble.push(`blocked ${event.blockedURI}`));
addEventListener("error", (event) => trouble.push(`error ${event.message}`), true);
</script>"""
PROBE = """<script>
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
drawn.catch((error) => trouble.push(`${error}`)).then(() => {
  const found = {
    trouble,
    fetched: performance.getEntriesByType("resource").map((entry) => entry.name),
    marks: all(".chart").map((chart) => all(".cartesianlayer :is(.point, .js-line, path.box)", chart).length),
    injected: all("body img, td b, svg a, tspan[style*=bold], tspan[style*=italic]").length,
    buttons: [...new Set(all(".modebar-btn").map((button) => button.dataset.title))],
    text: Object.fromEntries(
      ["td", "h3", "p", ".ytick", ".xtick", ".legendtext"].map((s) => [s, all(s).map((node) => node.textContent)])
    ),
  };
  document.documentElement.textContent = `FOUND:${encodeURIComponent(JSON.stringify(found))}:`;
});
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_in_a_browser_every_chart_is_drawn_and_names_stay_text(full, tmp_path):
    page = Path(full["path"]).read_text(encoding="utf-8").replace("<title>", WATCH + "<title>", 1)
    (tmp_path / "page.html").write_text(page + PROBE, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom virtual-time-budget=60000 window-size=1300,900"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
    found = json.loads(unquote(re.search(r"FOUND:([^:$]*):", done.stdout)[1]))

    assert found["trouble"] == found["fetched"] == []
    assert len(found["marks"]) == full["charts"] and all(found["marks"])
    assert len(found["buttons"]) == 4  # none that sends the chart anywhere
    assert found["injected"] == 0
    for place in "td", "h3", ".ytick", ".legendtext":
        assert HOSTILE in found["text"][place]
    assert BREAKOUT in found["text"]["td"] and BREAKOUT in found["text"][".xtick"]
    assert any(BREAKOUT in text for text in found["text"]["p"])
