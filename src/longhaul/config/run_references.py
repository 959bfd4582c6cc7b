"""Checking that each placeholder in a shell stage names something that the config has."""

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
from longhaul.stage import BUILT_IN

# The valid placeholders. A ChainMap, so that a dataset's are not copied for each experiment.
Known = ChainMap[str, None]

ALWAYS_AVAILABLE = (names.FOLDER, names.CHECKPOINTS, names.DEADLINE, names.THREADS)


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
    """An inference dataset that lists only files inherits the training set's shell stages."""
    files = own.readable if own.python else own.files_read()
    read = [index for index, stage in enumerate(own.run) if stage.name in files]
    if not read or scan.run or scan.fields or scan.reference or scan.has_whole_samples:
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
    # An inference dataset may inherit its steps, so it is skipped.
    inference = {name for each in experiments.values() for name in each.infer.datasets}
    trained_on = ((user, name) for user, each in experiments.items() for name in each.datasets)
    for user, name in trained_on:
        dataset = config.datasets.get(name)
        # A sweep may train on a copy of an inference dataset, so sweeps are skipped too.
        if dataset is None or name in inference or experiments[user].matrix:
            continue
        where, never = ("datasets", name, "success"), "would never be checked"
        if dataset.success.infer:
            fix = f"Move it to experiments.{user}.success.infer."
            yield (*where, "infer"), f"{never}: it is for a dataset in infer.datasets. {fix}"
        has = {*BUILT_IN, *(step.STAGE.name for step in dataset.stage_steps)}
        for stage, conditions in dataset.success:
            if conditions and stage not in has:
                fix = "Add the step, or remove this."
                yield (*where, stage), f"{never}: prepare has no {stage}. {fix}"


def _in_experiment(
    where: Location,
    experiment: ExperimentSettings | CommandExperiment,
    dataset: DatasetSettings | None,
    of_files: Known,
) -> Faults:
    known, taken = [], {}
    if dataset:
        known += [f"{names.STAGES}.{stage.name}" for stage in dataset.run]
        has_samples = dataset.fields or dataset.reference or dataset.has_whole_samples
        known += [names.SHARDS] if has_samples else []
        taken = dict.fromkeys((stage.name for stage in dataset.run), "a stage of its dataset")
    if isinstance(experiment, CommandExperiment):
        yield from _in_conditions((*where, "success"), experiment.success, experiment.run[-1])
    else:
        known += [*names.OF_TRAINING, *names.OF_INFERENCE]
        datasets = (*experiment.datasets[1:], *experiment.infer.datasets)
        known += [f"{file}.{name}" for file in names.OF_INFERENCE for name in datasets]
        taken |= dict.fromkeys(datasets, "a dataset that it infers on")
        for step, conditions in experiment.success:
            yield from _in_conditions((*where, "success", step), conditions)
    for index, stage in enumerate(experiment.run):
        if stage.name in taken:
            yield (*where, "run", index), f"has the name of {taken[stage.name]}. Rename it."
    yield from _in_stages(where, experiment.run, _with(of_files, known))


def _of_files(dataset: DatasetSettings) -> list[str]:
    return [f"{form}.{file}" for file in dataset.files for form in (names.FILES, names.UNPACKED)]


def _of_stage(stage: RunStage) -> list[str]:
    code = [names.CODE] if stage.code or stage.git else []
    return [*code, *(f"{names.PARAMS}.{name}" for name in stage.params)]


def _with(known: Known, more: Iterable[str]) -> Known:
    return known.new_child(dict.fromkeys(more))


def _in_stages(where: Location, stages: Sequence[RunStage], inputs: Known) -> Faults:
    for index, stage in enumerate(stages):
        earlier = [f"{names.STAGES}.{each.name}" for each in stages[:index]]
        known = _with(inputs, [*ALWAYS_AVAILABLE, *earlier, *_of_stage(stage)])
        yield from _unknown((*where, "run", index), stage.placeholders, known)
        yield from _in_conditions((*where, "run", index, "success"), stage.success, stage)


def _in_conditions(
    where: Location, conditions: Sequence[Condition], stage: RunStage | None = None
) -> Faults:
    shared = _with(Known(), [names.FOLDER, *(_of_stage(stage) if stage else ())])
    for index, condition in enumerate(conditions):
        known = _with(shared, [names.CODE] if condition.code else [])
        yield from _unknown((*where, index), names.named_in([condition.sh or ""]), known)


def _unknown(where: Location, used: Sequence[str], known: Known) -> Faults:
    if name := next((name for name in used if name not in known), None):
        yield where, partial(_unknown_placeholder, name, known)


def _unknown_placeholder(name: str, known: Known) -> str:
    if name == names.CODE:
        return f"names {{{name}}}, and has none. List its files in `code`."
    fix = f"{suggestion(name, known)} To keep the braces, write {{{{{name}}}}}."
    return f"names {{{name}}}, which stands for nothing there. {fix}"
