"""Sizes and nesting past the stated limits are refused in one short line, before any work."""

import sys
from functools import reduce

import gymnasium
import pytest

import bidray
from bidray import cli
from bidray_envs.errors import BidrayError
from bidray_envs.market import load_market
from bidray_envs.settings import parse_overrides

BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
FILES = {
    "alias": BOMB,
    "deeper than the limit of 16": "a: " + "[" * 999,
    "larger than the limit of 1,048,576": "#" * (2**20 + 1),
    "not valid YAML": "a: 2024-13-45",
    "the key 'seed' on line 3 repeats that on line 1": "seed: 1\nother: 2\nseed: 3",
    "the key 'low' on line 1 repeats": '{"space": {"gamma": {"low": 0, "low": 1}}}',
}
TAKE_FILES = [
    "simulate --days 1 --out out --market FILE",
    "simulate --days 1 --out out --config FILE",
    "import logs --out out --config FILE",
    "train iql --data DATA --out out --config FILE",
    "evaluate pid --data DATA --protocol market --market FILE",
    "sweep FILE --data DATA --out out",
    "sweep iql --data DATA --out out --config FILE",
    "leaderboard iql --data DATA --out out --config FILE",
    "pacing explore --data DATA --out out --config FILE",
    "mechanism tune --data DATA --out out --config FILE",
    "submit --address http://127.0.0.1:9 -- sweep FILE --data DATA --out out",
]


@pytest.fixture
def refusal(small_dataset, tmp_path, monkeypatch, capsys):
    """The line that a command is refused with. It runs in this process, to be quick."""
    monkeypatch.chdir(tmp_path)
    names = {"DATA": str(small_dataset), "FILE": "file.yaml"}

    def run(command):
        with pytest.raises(SystemExit, match="2"), cli.exit_on_mistake():
            cli.app([names.get(word, word) for word in command.split()])
        (line,) = capsys.readouterr().err.splitlines()
        assert len(line) < 800 and not (tmp_path / "out").exists()
        return line

    return run


@pytest.mark.parametrize("message", FILES)
def test_every_command_refuses_a_hostile_file(refusal, tmp_path, message):
    (tmp_path / "file.yaml").write_text(FILES[message])
    for command in TAKE_FILES:
        assert message in refusal(command), command


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--days 100001", "100,000"),
        ("volume=1e9", "100000000"),
        ("advertisers=4097", "4096"),
        ("ticks=1441", "1440"),
        ("slots=17", "16"),
        ("advertisers=4000 ticks=51", "200,000"),
        ("--impressions volume=5e6", "3,000,000 rows"),
        ("traffic=[1e308,1e308]", "1000000000000000"),
        (f"category_size={10**30}", "4096"),
        ("volume=" + "9" * 5_000, "not valid YAML"),
        ("volume=0x" + "f" * 5_000, "100000000"),
        ("budgets=" + "[" * 17, "deeper"),
        ("budgets=[&a,*a]", "alias"),
        ("volume=10 ticks=4 volume=20", "volume is given more than once"),
        ("x" * 100_000 + "=1", "unknown setting"),
    ],
    ids=lambda text: text[:20],
)
def test_a_market_past_the_limits_is_refused(refusal, words, message):
    days = "" if "--days" in words else "--days 1"
    assert message in refusal(f"simulate {days} --out out {words}")


def test_python_arguments_have_the_same_limits(small_dataset, tmp_path):
    deep = reduce(lambda inner, _: [inner] * 9, range(sys.getrecursionlimit() + 1), 1)
    out, endless = tmp_path / "out", range(10**12)
    for message, mistake in {
        "bad setting budgets": lambda: bidray.simulate(days=1, out=out, budgets=deep),
        "--days must be": lambda: bidray.simulate(days=1e3, out=out),
        "at most 100000 items": lambda: bidray.import_logs("logs", out, days=endless),
        "bad setting days": lambda: gymnasium.make("bidray/Replay-v0", data=small_dataset, days=endless),
        "between 1 and 65,536": lambda: gymnasium.make_vec("bidray/Replay-v0", 65_537, data=small_dataset),
        "limit of 262,144": lambda: gymnasium.make_vec("bidray/Market-v0", 6_000),
        "limit of 16,777,216": lambda: gymnasium.make_vec("bidray/Market-v0", 1_000, ticks=1_440),
        "4096": lambda: gymnasium.make("bidray/Market-v0", advertisers=5_000),
        "limit of 5,000,000": lambda: bidray.pacing.explore(small_dataset, out, campaigns=10**400),
    }.items():
        with pytest.raises(BidrayError, match=message):
            mistake()
    assert not out.exists()


def test_large_markets_are_within_the_limits():
    market = load_market("dense", parse_overrides(["advertisers=200", "ticks=96", "slots=5", "volume=5e6"]))
    assert (market.advertisers, market.ticks, market.slots, market.volume) == (200, 96, 5, 5_000_000)
