"""Choosing a SABATH model's labels for a dataset, and translating their placeholders."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from longhaul.config.messages import suggestion
from longhaul.config.placeholders import named_in
from longhaul.config.sabath.manifests import ARCHIVE, LIST, ModelManifest
from longhaul.errors import LonghaulError

# Matches anything that looks like one of our placeholders, and {dataset.ID} for any ID.
PLACEHOLDER = re.compile(r"(?<![$\\])\{(dataset\.[^{}]+|[A-Za-z_][\w-]*(?:\.[\w-]+)*)\}")
# A folder of symbolic links, for commands that expect a dataset's files in one folder.
LINKS = "{folder}/.dataset"


@dataclass(frozen=True)
class Part:
    """One of a dataset's files, as a command sees it."""

    file: str  # its name in the config
    kind: str = "file"
    unpacks_to: str | None = None  # a .tar file's name without the extension

    @property
    def is_folder(self) -> bool:
        return self.kind in (ARCHIVE, LIST)

    @property
    def path(self) -> str:
        if self.unpacks_to:
            return f"{{unpacked.{self.file}}}/{{params.folder_of_{self.file}}}"
        return f"{{files.{self.file}}}"


@dataclass(frozen=True)
class Data:
    """A dataset, as a model's commands see it."""

    name: str
    aliases: set[str]  # the labels that select it, in lower case
    parts: dict[str, Part]  # by the ids of its fragments

    def lacks(self, commands: Iterable[str]) -> list[str]:
        """The fragments that the commands use but this dataset does not have."""
        names = (name for command in commands for name in PLACEHOLDER.findall(command))
        ids = (name.partition(".")[2] for name in names if name.startswith("dataset."))
        return [i for i in ids if not {i, i.removesuffix(".dir")} & self.parts.keys()]


def labels_for(model: ModelManifest, data: Data, chosen: str | None, where: str) -> list[str]:
    if chosen is not None and chosen not in model.run:
        raise LonghaulError(f"{where}.label cannot be {chosen}. {suggestion(chosen, model.run)}")
    labels = [chosen] if chosen is not None else _fitting(model, data)
    if not labels:
        raise LonghaulError(
            f"{where}.label is missing, and no one label of {model.name} fits the dataset "
            f"{data.name}. Choose from: {', '.join(model.run)}."
        )
    for label in labels:
        if lacking := data.lacks(model.run[label]):
            raise LonghaulError(
                f"{where}: the label {label} of {model.name} reads the fragment {lacking[0]}, and "
                f"the dataset has {', '.join(data.parts) or 'none'}. Name a dataset that has it."
            )
    return labels


def _fitting(model: ModelManifest, data: Data) -> list[str]:
    """Labels are alternatives, so among several only one that matches the dataset is chosen."""
    for alias in sorted(data.aliases, key=lambda alias: alias != data.name.lower()):
        if named := [label for label in model.run if label.lower() == alias]:
            return named[:1]
    if len(model.run) == 1:
        return list(model.run)
    able = [label for label, commands in model.run.items() if not data.lacks(commands)]
    by_fragment = [label for label in able if label in data.parts]
    return by_fragment or (able if len(able) == 1 else [])


class Translation:
    """Translates one stage's commands, and collects the links and parameters that they need."""

    def __init__(self, model: ModelManifest, data: Data) -> None:
        self._model, self._data = model, data
        self._all = list(data.parts.values())
        self._links: dict[str, Sequence[Part]] = {}
        self.params: dict[str, str] = {}

    def of(self, command: str) -> str:
        return PLACEHOLDER.sub(lambda found: self._ours(found[1]), command)

    @property
    def first_commands(self) -> list[str]:
        return [
            " && ".join([f"mkdir -p {folder}", *(_linking(part, folder) for part in parts)])
            for folder, parts in self._links.items()
        ]

    def _ours(self, name: str) -> str:
        parts, fragment = self._data.parts, name.partition(".")[2]
        names = {"config.model_name": self._model.name, "config.dataset_name": self._data.name}
        if name in names:
            self.params[fragment] = names[name]
            return f"{{params.{fragment}}}"
        if name == "source":
            return "{code}"
        if name == "dataset":
            return self._folder(self._all, LINKS)
        if name.startswith("dataset.") and (part := parts.get(fragment)):
            if part.unpacks_to:
                self.params[f"folder_of_{part.file}"] = part.unpacks_to
            return part.path
        if name.startswith("dataset.") and (part := parts.get(fragment.removesuffix(".dir"))):
            return self._folder([part], f"{LINKS}.{part.file}")
        # SABATH leaves other braces as they are.
        return f"{{{{{name}}}}}" if named_in([f"{{{name}}}"]) else f"{{{name}}}"

    def _folder(self, parts: Sequence[Part], links: str) -> str:
        if len(parts) == 1 and parts[0].is_folder:
            return f"{{unpacked.{parts[0].file}}}"
        self._links[links] = parts
        return links


def _linking(part: Part, folder: str) -> str:
    sources = f"{{unpacked.{part.file}}}/*" if part.is_folder else f"{{files.{part.file}}}"
    # Keep a link that an interrupted attempt made, but fail if two files have the same name.
    return (
        f'for f in {sources}; do [ "$f" -ef {folder}/"${{f##*/}}" ] || ln -s "$f" {folder}/; done'
    )
