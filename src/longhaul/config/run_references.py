"""Holding the placeholders in users' commands to what the rest of the config has."""

from collections.abc import Iterator, Sequence

from longhaul.config import placeholders as names
from longhaul.config.dataset import DatasetSettings
from longhaul.config.messages import Location, suggestion
from longhaul.config.run import CommandExperiment, RunStage
from longhaul.config.settings import Config, ExperimentSettings
from longhaul.config.success import Condition
from longhaul.errors import LonghaulError

Faults = Iterator[tuple[Location, str]]

TOLD = (names.FOLDER, names.CHECKPOINTS, names.DEADLINE, names.THREADS)


def broken_run_references(config: Config) -> Faults:
    for name, dataset in config.datasets.items():
        yield from _in_stages(("datasets", name), dataset.run, _of_files(dataset))
        for stage, conditions in dataset.success:
            yield from _in_conditions(("datasets", name, "success", stage), conditions)
        yield from _never_checked(name, dataset, config)
        for file, source in dataset.files.items():
            for stage, conditions in source.success:
                location = ("datasets", name, "files", file, "success", stage)
                yield from _in_conditions(location, conditions)
    for name, experiment in config.experiments.items():
        yield from _in_experiment(("experiments", name), experiment, config)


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


def _never_checked(name: str, dataset: DatasetSettings, config: Config) -> Faults:
    """A further dataset may take its steps from the training's, so it is not judged."""
    where, experiments = ("datasets", name, "success"), config.with_models
    if any(name in each.infer.datasets for each in experiments.values()):
        return
    # Nor is a sweep's copy of one.
    users = [n for n, each in experiments.items() if each.dataset == name and not each.matrix]
    if dataset.success.infer and users:
        cure = f"Move it to experiments.{users[0]}.success.infer."
        yield (*where, "infer"), f"would never be checked: it is for a further dataset. {cure}"
    if dataset.success.reconstruct and users and not dataset.reconstruct:
        cure = "Add the step, or remove this."
        yield (*where, "reconstruct"), f"would never be checked: prepare has no reconstruct. {cure}"


def _in_experiment(
    where: Location, experiment: ExperimentSettings | CommandExperiment, config: Config
) -> Faults:
    known, taken = [], {}
    if experiment.dataset:
        if (dataset := config.datasets.get(experiment.dataset)) is None:
            cure = suggestion(experiment.dataset, config.datasets) if config.datasets else "Add it."
            yield (*where, "dataset"), f"names {experiment.dataset}, which is no dataset. {cure}"
            return
        known += [*_of_files(dataset), *(f"{names.STAGES}.{stage.name}" for stage in dataset.run)]
        known += [names.SHARDS] if dataset.fields or dataset.reference or dataset.python else []
        taken = dict.fromkeys((stage.name for stage in dataset.run), "a stage of its dataset")
    if isinstance(experiment, CommandExperiment):
        yield from _in_conditions((*where, "success"), experiment.success, experiment.run[-1])
    else:
        known += [*names.OF_TRAINING, *names.OF_INFERENCE]
        known += [f"{file}.{d}" for file in names.OF_INFERENCE for d in experiment.infer.datasets]
        taken |= dict.fromkeys(experiment.infer.datasets, "a dataset that it infers on")
        for step, conditions in experiment.success:
            yield from _in_conditions((*where, "success", step), conditions)
    for place, stage in enumerate(experiment.run):
        if stage.name in taken:
            yield (*where, "run", place), f"has the name of {taken[stage.name]}. Rename it."
    yield from _in_stages(where, experiment.run, known)


def _of_files(dataset: DatasetSettings) -> list[str]:
    return [f"{form}.{file}" for file in dataset.files for form in (names.FILES, names.UNPACKED)]


def _of_stage(stage: RunStage) -> list[str]:
    code = [names.CODE] if stage.code or stage.git else []
    return [*code, *(f"{names.PARAMS}.{name}" for name in stage.params)]


def _in_stages(where: Location, stages: Sequence[RunStage], inputs: Sequence[str]) -> Faults:
    for place, stage in enumerate(stages):
        earlier = [f"{names.STAGES}.{each.name}" for each in stages[:place]]
        known = [*TOLD, *inputs, *earlier, *_of_stage(stage)]
        yield from _unknown((*where, "run", place), stage.placeholders, known)
        yield from _in_conditions((*where, "run", place, "success"), stage.success, stage)


def _in_conditions(
    where: Location, conditions: Sequence[Condition], stage: RunStage | None = None
) -> Faults:
    for place, condition in enumerate(conditions):
        known = [names.FOLDER, *(_of_stage(stage) if stage else ())]
        known += [names.CODE] if condition.code else []
        yield from _unknown((*where, place), names.named_in([condition.sh or ""]), known)


def _unknown(where: Location, used: Sequence[str], known: Sequence[str]) -> Faults:
    for name in used:
        if name == names.CODE and name not in known:
            yield where, f"names {{{name}}}, and has none. List its files in `code`."
        elif name not in known:
            cure = f"{suggestion(name, set(known))} To keep the braces, write {{{{{name}}}}}."
            yield where, f"names {{{name}}}, which stands for nothing there. {cure}"
