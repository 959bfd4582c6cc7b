"""Replacing the `sabath` key of a dataset or an experiment by ordinary settings."""

import logging
import re
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from pydantic import Field, ValidationError

from longhaul.config.layers import SABATH, Layer, merged
from longhaul.config.limits import size_of
from longhaul.config.matrix import Expansion
from longhaul.config.messages import dotted, explain, no_dataset
from longhaul.config.paths import unusable_text
from longhaul.config.placeholders import CODE, named_in
from longhaul.config.sabath.commands import Data, Part, Translation, labels_for
from longhaul.config.sabath.manifests import (
    ARCHIVE,
    LIST,
    DatasetManifest,
    Fragment,
    ModelManifest,
    Text,
    read_manifest,
)
from longhaul.errors import LonghaulError
from longhaul.schema import Settings, checksum

log = logging.getLogger(__name__)


class DatasetChoice(Settings):
    manifest: Text


class ModelChoice(DatasetChoice):
    label: Text | None = None
    # These override the manifest, and are validated as part of the shell stage.
    git: dict[str, Any] = Field(default_factory=dict)
    env: dict[str, Any] = Field(default_factory=dict)
    secrets: Any = None
    untracked: Any = None


Choice = TypeVar("Choice", bound=DatasetChoice)


def add_dataset_manifests(whole: Expansion) -> None:
    """Insert each manifest as a layer below the file that names it, which can then override it."""
    layers = enumerate(whole.layers)
    named_last_in = {
        name: n for n, each in layers for name, _ in _with_manifest(each.values, "datasets")
    }
    under: list[list[Layer]] = [[] for _ in whole.layers]
    for name, _ in _with_manifest(whole.values, "datasets"):
        file, manifest = _dataset_manifest(whole, name)
        _warn_of_ignored_keys(file, manifest)
        files = {_name(each.id): _source(each) for each in manifest.fragments}
        if len(files) < len(manifest.fragments):
            raise LonghaulError(f"{file}: two fragments have the same id. Give each its own.")
        _check_added(whole, ("datasets", name), file, {"fragments": list(files.values())})
        under[named_last_in[name]].append(Layer(file, {"datasets": {name: {"files": files}}}))
    if any(under):
        whole.layers = [each for n, own in enumerate(whole.layers) for each in (*under[n], own)]
        whole.values = merged(whole.layers)


def translate(whole: Expansion) -> None:
    """Put the stages of an experiment's manifest at the start of its `run` list."""
    # A sweep's points share these.
    models: dict[str, ModelManifest] = {}
    datasets: dict[str, Data] = {}
    for name, settings in _with_manifest(whole.values, "experiments"):
        entry = ("experiments", name)
        choice = _choice(whole, entry, ModelChoice)
        where = whole.message((*entry, SABATH), "").strip()
        if (file := choice.manifest) not in models:
            models[file] = read_manifest(file, ModelManifest, where)
            _warn_of_ignored_keys(file, models[file])
        if "model" in settings:
            raise LonghaulError(f"{where} stands in place of model. Remove one of the two.")
        if (dataset := repr(settings.get("dataset"))) not in datasets:
            datasets[dataset] = _data(whole, name)
        model, data, stages = models[file], datasets[dataset], []
        whole.grow(size_of(model.run), (*entry, SABATH))
        for label in labels_for(model, data, choice.label, where):
            stages.append(_stage(model, label, data, choice))
            _check_added(whole, entry, file, stages[-1])
        own = settings.get("run", [])
        settings["run"] = [*stages, *own] if isinstance(own, list) else own
    for section in ("datasets", "experiments"):
        for _, settings in _with_manifest(whole.values, section):
            del settings[SABATH]


def _check_added(
    whole: Expansion, entry: tuple[str, str], file: str, values: dict[str, Any]
) -> None:
    """Apply the config's size limits and string checks to what a manifest adds."""
    whole.grow(size_of(values), (*entry, SABATH))
    if fault := next(unusable_text(values), None):
        raise LonghaulError(f"{file}: {dotted(fault[0])} {fault[1]}")


def _with_manifest(values: dict[str, Any], section: str) -> Iterator[tuple[str, dict[str, Any]]]:
    entries = values.get(section)
    for name, settings in entries.items() if isinstance(entries, dict) else ():
        if isinstance(settings, dict) and settings.get(SABATH) is not None:
            yield str(name), settings


def _choice(whole: Expansion, entry: tuple[str, str], kind: type[Choice]) -> Choice:
    given = whole.values[entry[0]][entry[1]][SABATH]
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        location, problem = explain(error, kind)
        raise LonghaulError(whole.message((*entry, SABATH, *location), problem)) from None


def _dataset_manifest(whole: Expansion, name: str) -> tuple[str, DatasetManifest]:
    file = _choice(whole, ("datasets", name), DatasetChoice).manifest
    where = whole.message(("datasets", name, SABATH), "").strip()
    return file, read_manifest(file, DatasetManifest, where)


def _source(fragment: Fragment) -> dict[str, Any]:
    source = {"url": fragment.url, "size": fragment.size} | fragment.pins
    return source | ({"list": True, "limit": fragment.limit} if fragment.kind == LIST else {})


def _data(whole: Expansion, experiment: str) -> Data:
    name, datasets = (
        whole.values["experiments"][experiment].get("dataset"),
        whole.values.get("datasets"),
    )
    datasets = datasets if isinstance(datasets, dict) else {}
    if name is None:
        return Data("none", set(), {})
    location = ("experiments", experiment, "dataset")
    if isinstance(name, list):
        raise LonghaulError(
            whole.message(location, "is a list, and a manifest takes one. Name one.")
        )
    if not isinstance(name, str) or not isinstance(settings := datasets.get(name), dict):
        raise LonghaulError(whole.message(location, no_dataset(name, datasets)))
    files = settings["files"] if isinstance(settings.get("files"), dict) else {}
    parts = {
        file: Part(file, LIST if isinstance(source, dict) and source.get("list") else "file")
        for file, source in files.items()
    }
    if SABATH not in settings:
        return Data(name, {name.lower()}, parts)
    file, manifest = _dataset_manifest(whole, name)
    for fragment in manifest.fragments:
        if parts.pop(_name(fragment.id), None):
            parts[fragment.id] = _part(fragment)
    stem = file.rpartition("/")[2].removesuffix(".json")
    return Data(manifest.name, {each.lower() for each in (manifest.name, stem, name)}, parts)


def _part(fragment: Fragment) -> Part:
    base = unquote(urlsplit(fragment.url).path).rpartition("/")[2]
    is_tar = fragment.kind == ARCHIVE and base.endswith(".tar")
    return Part(_name(fragment.id), fragment.kind, base.removesuffix(".tar") if is_tar else None)


def _stage(model: ModelManifest, label: str, data: Data, choice: ModelChoice) -> dict[str, Any]:
    """One stage, since a label's commands work in one folder and edit one copy of the source."""
    translation = Translation(model, data)
    commands = [translation.of(command) for command in model.run[label]]
    success = [
        {kind: translation.of(text) if kind == "sh" else text for kind, text in each.items()}
        for each in model.success
    ]
    env = {name: translation.of(value) for name, value in model.env_vars.items()} | choice.env
    named = named_in([*commands, *map(str, env.values())])
    in_conditions = named_in(each.get("sh", "") for each in success)
    if any("{dataset" in each.get("sh", "") for each in model.success):
        raise LonghaulError(
            f"{choice.manifest}: a condition in success reads the dataset, and sees only what the "
            "commands have left. Make it a last command."
        )
    if CODE in in_conditions and CODE not in named:
        commands.insert(0, f"test -d {{{CODE}}}")
    git = _git(model, choice.git) if CODE in (*named, *in_conditions) else None
    if git == {}:
        raise LonghaulError(f"{choice.manifest} names {{source}}, and has no git. Add one.")
    stage = {
        "name": _name(label),
        "command": [*translation.first_commands, *commands],
        "params": translation.params,
        "env": env,
        "secrets": choice.secrets,
        "untracked": choice.untracked,
        "git": git,
        "success": success,
    }
    return {key: value for key, value in stage.items() if value}


def _git(model: ModelManifest, own: dict[str, Any]) -> dict[str, Any]:
    if not (git := model.git):
        return own
    version = {"ref": git.tag or git.branch, "commit": git.commit}
    given = {"url": git.origin} | ({} if own.keys() & version.keys() else version)
    return {key: value for key, value in given.items() if value} | own


def _name(text: str) -> str:
    """Make a folder name from an id or a label, which may be any text."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "_", text).lstrip("_-")[:64]
    return name if name == text else f"{name or 'x'}_{checksum(text)[:6]}"


def _warn_of_ignored_keys(file: str, manifest: DatasetManifest | ModelManifest) -> None:
    if keys := list(manifest.ignored()):
        fix = " Meet its requirements yourself, or in resources.setup." * ("requirements" in keys)
        log.warning("Note: of %s, longhaul ignores %s.%s", file, ", ".join(keys), fix)
