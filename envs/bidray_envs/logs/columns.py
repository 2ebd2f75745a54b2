"""The columns of AuctionNet's two kinds of file, and how a file's own header is matched to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Literal, NamedTuple

from bidray_envs.errors import BidrayError, unknown

Kind = Literal["impressions", "trajectories"]


class ColumnType(Enum):
    NUMBER = auto()
    DAY = auto()  # a whole number or a date
    ID = auto()  # a whole number or a name
    NAME = auto()  # text, even if it looks like a number
    VECTOR = auto()  # several numbers in a cell; the reader passes it on unparsed


class Column(NamedTuple):
    title: str  # in headers and messages
    type: ColumnType = ColumnType.NUMBER


# The columns that a kind of file may have, by their names in code.
Schema = Mapping[str, Column]

_SHARED = {
    "day": "deliveryPeriodIndex",
    "advertiser": "advertiserNumber",
    "category": "advertiserCategoryIndex",
    "budget": "budget",
    "target": "CPAConstraint",
    "tick": "timeStepIndex",
}
# Our name for each column, and AuctionNet's.
COLUMNS: dict[Kind, dict[str, str]] = {
    "impressions": {
        **_SHARED,
        "remaining": "remainingBudget",
        "impression": "pvIndex",
        "value": "pValue",
        "sigma": "pValueSigma",
        "bid": "bid",
        "won": "xi",
        "slot": "adSlot",
        "cost": "cost",
        "shown": "isExposed",
        "conversions": "conversionAction",
        "price": "leastWinningCost",
        "ended": "isEnd",
    },
    "trajectories": {
        **_SHARED,
        "total_spend": "realAllCost",
        "total_conversions": "realAllConversion",
        "state": "state",
        "action": "action",
        "reward": "reward",
        "expected": "reward_continuous",
        "done": "done",
        "next_state": "next_state",
    },
}
TITLES = COLUMNS["impressions"] | COLUMNS["trajectories"]
IDS = ("day", "advertiser", "category", "tick", "impression")
STATES = ("state", "next_state")
_TYPES = {
    "day": ColumnType.DAY,
    **dict.fromkeys(["advertiser", "category", "impression"], ColumnType.ID),
    **dict.fromkeys(STATES, ColumnType.VECTOR),
}
AUCTIONNET_SCHEMA: Schema = {name: Column(title, _TYPES.get(name, ColumnType.NUMBER)) for name, title in TITLES.items()}
# An impression log with prices and none of these columns is traffic only: it can be replayed, but not trained on.
OUTCOMES = frozenset({"bid", "won", "slot", "cost", "shown", "conversions"})

# The columns that a file may lack, with what is assumed then, where that is worth saying.
OPTIONAL = {
    "advertiser": "all rows belong to advertiser 0",
    "category": "every advertiser is in category 0",
    "target": "campaigns have a budget and no CPA target",
    "remaining": "the budget left follows from the logged spend",
    "impression": "repeated impressions cannot be detected",
    "won": "wins follow from adSlot, isExposed and cost",
    "shown": "every win was shown and paid for",
    "expected": "expected conversions equal conversions",
    **dict.fromkeys(["sigma", "slot", "price", "ended", "total_spend", "total_conversions", "done", "next_state"]),
}


class NotALogError(BidrayError):
    """A file that is something else altogether, which a folder may hold beside its logs."""


def lacking(file: str, header: Sequence[str], missing: Sequence[str], is_log: bool) -> BidrayError:
    return (BidrayError if is_log else NotALogError)(
        f"{file} has no column {', '.join(missing)} (it has {', '.join(header):.300}); "
        f"name yours with --column {missing[0]}=NAME"
    )


@dataclass(frozen=True)
class Layout:
    kind: Kind | Literal["pacing"]
    schema: Schema
    header: Sequence[str]
    positions: dict[str, int]  # of the columns that we know, by our name

    @property
    def is_traffic_only(self) -> bool:
        return self.kind == "impressions" and OUTCOMES.isdisjoint(self.positions)

    @property
    def ignored(self) -> list[str]:
        return [title for index, title in enumerate(self.header) if title and index not in self.positions.values()]


@lru_cache(maxsize=4096)
def plain_title(title: str) -> str:
    return "".join(filter(str.isalnum, title.casefold()))


class Vocabulary:
    """Recognises column titles whatever their case, spaces and underscores. `mapping` is {our title: the file's}."""

    schema = AUCTIONNET_SCHEMA

    def __init__(self, mapping: Mapping[str, str]) -> None:
        standard = {plain_title(column.title): name for name, column in self.schema.items()}
        self._mapped: dict[str, str] = {}
        for title, theirs in mapping.items():
            if plain_title(title) not in standard:
                raise unknown("column", title, (column.title for column in self.schema.values()))
            if plain_title(theirs) in self._mapped:
                raise BidrayError(f"the column {theirs!r} is mapped twice; give each name its own")
            self._mapped[plain_title(theirs)] = standard[plain_title(title)]
        self._names = standard | self._mapped

    def unused(self, layouts: Sequence[Layout]) -> set[str]:
        """The mapped titles that no file has."""
        return set(self._mapped) - {plain_title(title) for layout in layouts for title in layout.header}

    def recognised(self, header: Sequence[str]) -> int:
        return sum(plain_title(title) in self._names for title in header)

    def match(self, header: Sequence[str], file: str) -> Layout:
        titles = [plain_title(title) for title in header]
        replaced = {self._mapped[title] for title in titles if title in self._mapped}
        found = [
            (self._names[title], index)
            for index, title in enumerate(titles)
            if title in self._mapped or (title in self._names and self._names[title] not in replaced)
        ]
        names = [name for name, _ in found]
        kind: Kind = "trajectories" if "state" in names and "value" not in names else "impressions"
        optional = OPTIONAL.keys() | (OUTCOMES if "price" in names and OUTCOMES.isdisjoint(names) else set())
        if missing := [title for name, title in COLUMNS[kind].items() if name not in names and name not in optional]:
            raise lacking(file, header, missing, is_log="tick" in names or len(missing) < 3)
        if twice := [title for name, title in COLUMNS[kind].items() if names.count(name) > 1]:
            raise BidrayError(f"{file} has two columns named {twice[0]}; rename or drop one")
        return Layout(kind, self.schema, header, {name: index for name, index in found if name in COLUMNS[kind]})
