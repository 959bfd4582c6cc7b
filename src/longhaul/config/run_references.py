"""Holding the placeholders in users' commands to what the rest of the config has."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from functools import partial

from longhaul.config import placeholders as names
from longhaul.config.dataset import DatasetSettings
from longhaul.config.messages import Faults, Location, suggestion
from longhaul.config.run import CommandExperiment, RunStage
from longhaul.config.settings import Config, ExperimentSettings
from longhaul.config.success import Condition
from longhaul.errors import LonghaulError

# Placeholders' names, as keys, so that a dataset's many are shared by all who read it.
Known = ChainMap[str, None]

TOLD = (names.FOLDER, names.CHECKPOINTS, names.DEADLINE, names.THREADS)


def broken_run_references(config: Config) -> Faults:
    of_files = {name: _with(Known(), _of_files(each)) for name, each in config.datasets.items()}
    yield from _never_checked(config)
    for name, dataset in config.datasets.items():
        yield from _in_stages(("datasets", name), dataset.run, of_files[name])
        for stage, conditions in dataset.success:
            yield from _in_conditions(("datasets", name, "success", stage), conditions)
        for file, source in dataset.files.items():
            for stage, conditions in source.success:
                location = ("datasets", name, "files", file, "success", stage)
                yield from _in_conditions(location, conditions)
    for name, experiment in config.experiments.items():
        read = next(iter(experiment.datasets), "")
        where, known = ("experiments", name), of_files.get(read, Known())
        yield from _in_experiment(where, experiment, config.datasets.get(read), known)


def with_stages_of(own: DatasetSettings, name: str, scan: DatasetSettings) -> DatasetSettings:
    """A further scan with only files goes through the stages that made the training's fields."""
    files = own.readable if own.python else own.files_read()
    read = [place for place, stage in enumerate(own.run) if stage.name in files]
    if not read or scan.run or scan.fields or scan.reference or scan.python:
        return scan
    stages = own.run[: read[-1] + 1]
    if any(stage.name in scan.files for stage in stages):
        return scan
    lacking = set(_of_files(own)) - set(_of_files(scan))
    if used := [each for stage in stages for each in stage.placeholders if each in lacking]:
        raise LonghaulError(
            f"datasets.{name} has no file {used[0].partition('.')[2]}, which the training set's "
            "stages read. Give its file that id, or give it fields of its own."
        )
    return scan.model_copy(update={"run": stages})


def _never_checked(config: Config) -> Faults:
    experiments = config.with_models
    # A further dataset may take its steps from the training's, so it is not judged.
    further = {name for each in experiments.values() for name in each.infer.datasets}
    trained_on = ((user, name) for user, each in experiments.items() for name in each.datasets)
    for user, name in trained_on:
        dataset = config.datasets.get(name)
        # Nor is a sweep's copy of one.
        if dataset is None or name in further or experiments[user].matrix:
            continue
        where, never = ("datasets", name, "success"), "would never be checked"
        if dataset.success.infer:
            cure = f"Move it to experiments.{user}.success.infer."
            yield (*where, "infer"), f"{never}: it is for a further dataset. {cure}"
        if dataset.success.reconstruct and not dataset.reconstruct:
            cure = "Add the step, or remove this."
            yield (*where, "reconstruct"), f"{never}: prepare has no reconstruct. {cure}"


def _in_experiment(
    where: Location,
    experiment: ExperimentSettings | CommandExperiment,
    dataset: DatasetSettings | None,
    of_files: Known,
) -> Faults:
    known, taken = [], {}
    if dataset:
        known += [f"{names.STAGES}.{stage.name}" for stage in dataset.run]
        known += [names.SHARDS] if dataset.fields or dataset.reference or dataset.python else []
        taken = dict.fromkeys((stage.name for stage in dataset.run), "a stage of its dataset")
    if isinstance(experiment, CommandExperiment):
        yield from _in_conditions((*where, "success"), experiment.success, experiment.run[-1])
    else:
        known += [*names.OF_TRAINING, *names.OF_INFERENCE]
        places = (*experiment.datasets[1:], *experiment.infer.datasets)
        known += [f"{file}.{place}" for file in names.OF_INFERENCE for place in places]
        taken |= dict.fromkeys(places, "a dataset that it infers on")
        for step, conditions in experiment.success:
            yield from _in_conditions((*where, "success", step), conditions)
    for place, stage in enumerate(experiment.run):
        if stage.name in taken:
            yield (*where, "run", place), f"has the name of {taken[stage.name]}. Rename it."
    yield from _in_stages(where, experiment.run, _with(of_files, known))


def _of_files(dataset: DatasetSettings) -> list[str]:
    return [f"{form}.{file}" for file in dataset.files for form in (names.FILES, names.UNPACKED)]


def _of_stage(stage: RunStage) -> list[str]:
    code = [names.CODE] if stage.code or stage.git else []
    return [*code, *(f"{names.PARAMS}.{name}" for name in stage.params)]


def _with(known: Known, more: Iterable[str]) -> Known:
    return known.new_child(dict.fromkeys(more))


def _in_stages(where: Location, stages: Sequence[RunStage], inputs: Known) -> Faults:
    for place, stage in enumerate(stages):
        earlier = [f"{names.STAGES}.{each.name}" for each in stages[:place]]
        known = _with(inputs, [*TOLD, *earlier, *_of_stage(stage)])
        yield from _unknown((*where, "run", place), stage.placeholders, known)
        yield from _in_conditions((*where, "run", place, "success"), stage.success, stage)


def _in_conditions(
    where: Location, conditions: Sequence[Condition], stage: RunStage | None = None
) -> Faults:
    shared = _with(Known(), [names.FOLDER, *(_of_stage(stage) if stage else ())])
    for place, condition in enumerate(conditions):
        known = _with(shared, [names.CODE] if condition.code else [])
        yield from _unknown((*where, place), names.named_in([condition.sh or ""]), known)


def _unknown(where: Location, used: Sequence[str], known: Known) -> Faults:
    if name := next((name for name in used if name not in known), None):
        yield where, partial(_stands_for_nothing, name, known)


def _stands_for_nothing(name: str, known: Known) -> str:
    if name == names.CODE:
        return f"names {{{name}}}, and has none. List its files in `code`."
    cure = f"{suggestion(name, known)} To keep the braces, write {{{{{name}}}}}."
    return f"names {{{name}}}, which stands for nothing there. {cure}"
