"""The directories that bidray writes, each known by its JSON description. Cheap to import, so `inspect` is quick."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bidray_envs import format_schemas
from bidray_envs.errors import damaged
from bidray_envs.storage import Location
from bidray_envs.storage.schema import validate_json

KEPT = "policy"  # where a run or sweep keeps what it made

type Migration = Callable[[dict[str, Any], Location], dict[str, Any]]


@dataclass(frozen=True)
class Format:
    """A versioned JSON file. Every version from 1 to `version` is read, and stored files are never rewritten for it.

    `migrations[n - 1](content, directory)` converts the content of version n to that of version n + 1.
    `schema` describes the current version.
    """

    kind: str
    file: str
    version: int
    schema: Any = dict
    migrations: tuple[Migration, ...] = ()

    def __post_init__(self) -> None:
        if len(self.migrations) != self.version - 1:
            raise ValueError(f"version={self.version} needs {self.version - 1} migrations, got {len(self.migrations)}")

    def is_in(self, directory: Location) -> bool:
        return (directory / self.file).is_file()

    def find(self, root: Location) -> Location | None:
        """`root`, or the directory that a run or sweep there keeps, if it is of this format."""
        return next(filter(self.is_in, (root, root / KEPT)), None)

    def read(self, directory: Location) -> dict[str, Any]:
        """The content, migrated to the current version and validated, without `format` and `version`."""
        file = directory / self.file
        content = file.read_versioned(self.kind, self.version)
        del content["format"]
        stored_version = content.pop("version")
        try:
            for migrate in self.migrations[stored_version - 1 :]:
                content = migrate(content, directory)
            validate_json(content, self.schema)
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(str(file), error) from None
        return content

    def write(self, directory: Location, content: Mapping[str, Any]) -> None:
        (directory / self.file).write_json({"format": f"bidray-{self.kind}", "version": self.version, **content})


DATASET = Format("dataset", "manifest.json", 1, format_schemas.get_dataset_schema)
RUN = Format("run", "run.json", 1, format_schemas.get_run_schema)
POLICY = Format("policy", "policy.json", 1, format_schemas.POLICY)
SWEEP = Format("sweep", "sweep.json", 1, format_schemas.get_sweep_schema)
LEADERBOARD = Format("leaderboard", "leaderboard.json", 1, format_schemas.LEADERBOARD)
SCORES = Format("scores", "scores.json", 1, format_schemas.get_scores_schema)
PACING_LOG = Format("pacing-log", "pacing.json", 1, format_schemas.PACING_LOG)
GAINS = Format("gains", "gains.json", 1, format_schemas.GAINS)
MECHANISM = Format("mechanism", "mechanism.json", 1, format_schemas.MECHANISM)
FRONTIER = Format("frontier", "frontier.json", 1, format_schemas.get_frontier_schema)
