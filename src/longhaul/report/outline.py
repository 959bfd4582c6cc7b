"""What a plan tells the report: its experiments, and every task behind them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

# The stage of an input that is read where it lies.
LOCAL = "file"


@dataclass(frozen=True)
class Planned:
    stage: str
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)  # role → key
    urls: list[str] = field(default_factory=list)
    token_env: str | None = None
    # The results folder and the place in it that hold copies of its outputs.
    shown_in: list[str] | None = None


@dataclass(frozen=True)
class Experiment:
    settings: dict[str, Any]
    dataset_settings: dict[str, Any]
    # The keys of its results by their place: "." for its own, or a further dataset's name.
    results: dict[str, list[str]]


@dataclass(frozen=True)
class Outline:
    tasks: dict[str, Planned]  # by key
    experiments: dict[str, Experiment]

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        return cls(
            {key: Planned(**task) for key, task in stored["tasks"].items()},
            {name: Experiment(**each) for name, each in stored["experiments"].items()},
        )

    def censored(self, censor: Callable[[Any], Any]) -> "Outline":
        """With all of users' free text passed through `censor`."""
        tasks = {
            key: replace(t, name=censor(t.name), settings=censor(t.settings), urls=censor(t.urls))
            for key, t in self.tasks.items()
        }
        experiments = {
            name: Experiment(censor(each.settings), censor(each.dataset_settings), each.results)
            for name, each in self.experiments.items()
        }
        return Outline(tasks, experiments)

    @property
    def result_keys(self) -> list[str]:
        places = (keys for each in self.experiments.values() for keys in each.results.values())
        return list(dict.fromkeys(key for keys in places for key in keys))
