"""What the plan passes to the report: its experiments, and every task that they depend on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

# The stage name given to a local file, which is read in place.
LOCAL = "file"


@dataclass(frozen=True)
class Planned:
    stage: str
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # role → key
    urls: list[str] = field(default_factory=list)
    token_env: str | None = None
    code: dict[str, str] = field(default_factory=dict)  # a user's file → its sha256
    checks: list[str] = field(default_factory=list)  # the keys of its success conditions' tasks
    work: tuple[int, str] | None = None  # an amount and its unit, if the plan knows them


@dataclass(frozen=True)
class Experiment:
    settings: dict[str, Any]
    dataset_settings: dict[str, Any]
    # The keys of its results by dataset: "." for its own, or an extra dataset's name.
    results: dict[str, list[str]]
    beside: list[str] = field(default_factory=list)  # the keys of its dataset's user-defined stages
    group: str | None = None  # shared by the points of a sweep that differ only in seed or fold


@dataclass(frozen=True)
class Outline:
    tasks: dict[str, Planned]  # by key
    experiments: dict[str, Experiment]
    left_out: list[str] = field(default_factory=list)  # experiments that are not finished

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        return cls(
            {key: Planned(**task) for key, task in stored["tasks"].items()},
            {name: Experiment(**each) for name, each in stored["experiments"].items()},
            stored.get("left_out", []),
        )

    def with_settings(self, change: Callable[[Any], Any]) -> "Outline":
        tasks = {key: replace(t, settings=change(t.settings)) for key, t in self.tasks.items()}
        experiments = {
            name: replace(
                each, settings=change(each.settings), dataset_settings=change(each.dataset_settings)
            )
            for name, each in self.experiments.items()
        }
        return replace(self, tasks=tasks, experiments=experiments)

    def censored(self, censor: Callable[[Any], Any]) -> "Outline":
        """Returns a copy with all user-supplied text passed through `censor`."""
        tasks = {
            key: replace(task, **{n: censor(getattr(task, n)) for n in ("name", "urls", "code")})
            for key, task in self.tasks.items()
        }
        return replace(self, tasks=tasks).with_settings(censor)

    @property
    def result_keys(self) -> list[str]:
        places = (keys for each in self.experiments.values() for keys in each.results.values())
        return list(dict.fromkeys(key for keys in places for key in keys))
