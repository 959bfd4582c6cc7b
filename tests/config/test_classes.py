"""Each setting is in the class that classes.py states: by its keys, its bits and its receipt."""

import csv
import json
import os
import re
import subprocess
import sys
from contextlib import chdir
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_limits

import longhaul
from longhaul.cluster import request
from longhaul.cluster.clock import Clock
from longhaul.config.resources import Resources
from longhaul.config.sabath.manifests import DatasetManifest, ModelManifest
from longhaul.errors import LonghaulError
from longhaul.models.autophasenn import solving
from longhaul.plan.selection import TaskCollector, select_targets, with_upstream
from longhaul.schema import checksum, flattened
from longhaul.stages.launch import Launch
from longhaul.stages.runner import run_task
from longhaul.store.folders import Store
from longhaul.store.redaction import redacted_command
from tests.config.classes import (
    CASES,
    CHECKS,
    DECIDES,
    FREE,
    LAYOUT,
    MODELS,
    NOISE,
    ONLY_ITS_DEFAULT,
    ROUNDING,
    Case,
)
from tests.config.studies import STUDIES, Site, config_with, put, study_of
from tests.planned import plan_of, run_jobs
from tests.project import REPOSITORY
from tests.server import Server
from tests.settings import REFUSED, all_settings, settings_of

SETTINGS = all_settings()
# They tell when and from where they were made. So does a column of history.csv.
OF_THEIR_MAKING = {("export", "reference.json"), ("download", "checkout.tar")}
# The names that are changed too.
RENAMED = "de"


def is_a_kinds_word(key):
    """As `by` or `name`, which has but one value in each kind."""
    return bool(re.fullmatch(r"'\w+'", SETTINGS[key].type))


def those(study, *effects):
    return [case for case in CASES if case.study == study and case.effect in effects]


class Run:
    """A study in a fresh store. Stages in `as_jobs` are started as a batch script does."""

    def __init__(self, site, values, *only, as_jobs=()):
        site.runs += 1
        self.folder, self.as_jobs, self.ran = site.folder / f"run {site.runs}", as_jobs, []
        self.store = self.folder / values.get("store", "store")
        self.results = self.folder / values.get("results", "results")
        config = site.config(values | {"store": str(self.store), "results": str(self.results)})
        plan = plan_of(config, self.folder / "state")
        for target in select_targets(plan, only or targets(plan)):
            run_jobs(plan, target(plan), self._run)

    def _run(self, task, path):
        resources = Resources(**task.schedule["resources"])
        if task.stage in self.as_jobs:
            self._as_a_job(task.stage, path, resources)
        else:
            run_task(task, Launch(path, resources.threads or 1), Clock(), lambda log: None)
        self.ran.append(self._folder(task).receipt())

    def _as_a_job(self, stage, path, resources):
        spread = request.rank_layout(stage, request.stated(resources))
        threads = resources.threads * spread.ranks // spread.nodes
        job = [REPOSITORY / "scripts" / "job.py", Path(longhaul.__file__).parent, path]
        options = f"--log log --batch 60 --threads {threads} {spread.options}".split()
        env = os.environ | {"SLURM_JOB_NUM_NODES": str(spread.nodes)}
        # A container runs whichever `python` it finds.
        env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
        done = subprocess.run([sys.executable, *job, *options], env=env, capture_output=True)
        assert done.returncode == 0, done.stderr

    def _folder(self, task):
        return Store(self.store).folder(task.stage, task.name, task.key)

    def bits(self, *stages):
        """By task, the digest of each output, less what tells when and from where it was made."""
        found = {}
        for receipt in self.ran:
            if receipt.stage in stages if stages else receipt.stage != "success":
                found[receipt.stage, receipt.key] = outputs = {
                    name: output["sha256"]
                    for name, output in receipt.outputs.items()
                    if (receipt.stage, name) not in OF_THEIR_MAKING
                }
                outputs["commit"] = receipt.facts.get("commit")
                if receipt.stage == "train":
                    with self.output(receipt, "history.csv").open() as stream:
                        rows = [row | {"seconds": None} for row in csv.DictReader(stream)]
                    outputs["history.csv"] = rows
        return found

    def receipt(self, stage):
        return next(receipt for receipt in self.ran if receipt.stage == stage)

    def output(self, receipt, name):
        return self._folder(receipt).path / name


def targets(plan):
    name, first = next(iter(plan.datasets.items()))
    has_samples = first.settings.fields or first.settings.python or first.settings.reference
    return ["all", *[f"export_{name}"] * bool(has_samples), *[f"run_{name}"] * bool(first.runs)]


class Proving(Site):
    def __init__(self, folder, server):
        super().__init__(folder, server)
        self.runs = 0
        self.usual = cache(lambda study: Run(self, config_with(study, [])))
        self.tasks = cache(self._tasks)

    def _tasks(self, text):
        config = self.config(json.loads(text))
        plan = plan_of(config, self.folder / "state", dry_run=True)
        asked = TaskCollector(Store(Path(config.store))).by(
            plan, select_targets(plan, targets(plan))
        )
        return with_upstream(asked.needed)

    def stages_that_differ(self, *configs):
        planned = (self.tasks(json.dumps(values)) for values in configs)
        before, after = ({(task.stage, task.key) for task in tasks} for tasks in planned)
        return {stage for stage, _ in before ^ after}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    with Server() as server, chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("STUDY_TOKEN", "a-token")
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("node")))
        yield Proving(folder, server)


def test_every_setting_has_its_class_stated():
    settings = {key for key in SETTINGS if not is_a_kinds_word(key)}
    stated = {case.key for case in CASES} | ONLY_ITS_DEFAULT.keys()
    assert sorted(settings - stated) == [], "State the class of these in classes.py"
    assert sorted(stated - settings) == []


def test_the_word_that_picks_a_kind_is_in_the_key(site):
    for key in filter(is_a_kinds_word, SETTINGS):
        group, name = key.rsplit(".", 1)
        case = next(c for c in CASES if c.key.startswith(f"{group}.") and c.effect == DECIDES)
        tasks = site.tasks(json.dumps(config_with(case.study, [case])))
        word = f'"{name}": "{SETTINGS[key].type[1:-1]}"'
        assert any(word in json.dumps(task.settings) for task in tasks), key


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.key} {case.effect} {case.study}")
def test_a_setting_changes_the_keys_of_just_the_stated_stages(site, case):
    before, after = (config_with(case.study, [case], changed=each) for each in (False, True))
    assert before != after
    assert site.stages_that_differ(before, after) == set(case.stages.split())


@pytest.mark.parametrize("key", [*REFUSED, *ONLY_ITS_DEFAULT])
def test_what_has_no_class_is_refused(site, key):
    name = key.rpartition(".")[2]
    study, value = {"scale": ("scan", {}), "fresh": ("cells", True)}.get(name, ("reference", 1))
    given = {key.partition("[]")[0]: [NOISE]} if name == "fresh" else {}
    with pytest.raises(LonghaulError, match=f"has {name}"):
        site.config(config_with(study, [Case("", study, key, value, given=given)]))


def in_another_order(values):
    if isinstance(values, dict):
        return {key: in_another_order(item) for key, item in reversed(values.items())}
    return [in_another_order(item) for item in values] if isinstance(values, list) else values


def with_all_that_is_free(study, *more):
    """With success conditions too, other names, and each group's keys in another order."""
    free = [case for case in those(study, FREE) if not case.key.endswith(".path")]
    checks = [case for case in those(study, CHECKS) if not case.given]
    values = config_with(study, [*free, *checks, *more])
    # Only the first dataset is exported.
    datasets = {name: in_another_order(each) for name, each in values.pop("datasets").items()}
    text = json.dumps(in_another_order(values) | {"datasets": datasets})
    return json.loads(re.sub(f'"([{RENAMED}])"', r'"\1_renamed"', text))


@pytest.mark.parametrize("study", STUDIES)
def test_free_settings_change_no_bit_of_the_data_or_of_a_users_stage(site, study):
    values, usual = with_all_that_is_free(study), site.usual(study).bits()
    # The next test trains.
    only = [f"export_{next(iter(values['datasets']))}"] * (study in MODELS.split())
    changed = Run(site, values, *only).bits()
    assert changed == {task: usual[task] for task in (changed if only else usual)}
    assert {stage for stage, _ in changed} >= ({"prepare", "shard", "export"} if only else set())


@pytest.mark.parametrize("study", MODELS.split())
def test_free_and_layout_settings_change_no_bit_of_a_model_or_its_predictions(site, study):
    cases = those(study, LAYOUT)
    changed, usual = Run(site, with_all_that_is_free(study, *cases)), site.usual(study)
    later = ("reconstruct", "train", "infer", "run")
    assert changed.bits(*later) == usual.bits(*later)
    assert list(changed.bits("shard").values()) != list(usual.bits("shard").values())
    for case in cases:
        recorded = flattened(changed.receipt(case.stages.split()[0]).settings)
        if case.stages != "download":
            assert recorded[case.key.removeprefix("datasets.*.")] == case.value


def test_the_threads_that_numpy_began_with_change_no_bit_of_a_score(site, monkeypatch):
    # Few of the study's own volumes round differently, so a product of many digits stands in.
    pair = np.random.default_rng(0).normal(size=(32, 2 * 32 * 32)).astype("f4").view("c8")
    products, errors = set(), solving.errors

    def scored(*crystals):
        products.add((pair.T @ pair[:, :9]).tobytes())
        return errors(*crystals)

    monkeypatch.setattr(solving, "errors", scored)
    for threads in (1, 2):
        with threadpool_limits(threads, "blas"):
            Run(site, config_with("crystals", []), "infer_e")
    assert len(products) == 1


@pytest.mark.parametrize("study", ["scan", "reference"])
def test_the_same_bytes_at_a_path_give_the_bits_that_their_download_gave(site, study):
    (case,) = [case for case in those(study, FREE) if case.key.endswith(".path")]
    local = Run(site, config_with(study, [case]), "export_d")
    assert local.receipt("export")
    assert local.bits().items() <= site.usual(study).bits().items()


def predictions(run):
    arrays = {}
    with h5py.File(run.results / "e" / "predictions.h5") as file:
        file.visititems(
            lambda name, item: arrays.update({name: item[()]} if hasattr(item, "dtype") else {})
        )
    return {name: values for name, values in arrays.items() if values.dtype.kind in "fc"}


def of_which_in_ci(chosen, values):
    """The others wait for `make acceptance`, for the time that they take."""
    return [pytest.param(v, marks=[] if v in chosen else pytest.mark.acceptance) for v in values]


@pytest.mark.parametrize("study", of_which_in_ci(["cells"], MODELS.split()))
def test_the_batch_of_inference_is_in_the_receipt_and_changes_only_rounding(site, study):
    (case,) = [case for case in those(study, ROUNDING) if case.key.endswith("batch_size")]
    changed, usual = Run(site, config_with(study, [case])), predictions(site.usual(study))
    assert changed.receipt("infer").run["batch_size"] == case.value
    assert usual
    for name, values in predictions(changed).items():
        # A faint voxel's phase is ill-conditioned.
        weight = usual["refined/amplitude"] if name == "refined/phase" else 1
        np.testing.assert_allclose(weight * values, weight * usual[name], 1e-3, 1e-3, err_msg=name)


def require_recorded(receipt, cases):
    for case in cases:
        name = case.key.rpartition(".")[2]
        if name == "setup":
            assert receipt.run["setup_sha256"] == checksum(case.value)
        elif name == "container":
            assert receipt.run[name] == redacted_command(" ".join(case.value))
        elif name == "device":
            assert receipt.run["device"].startswith(case.value)
        else:
            assert receipt.run[name] == case.value, case.key


def rounding_in(group):
    return [c for c in CASES if c.effect == ROUNDING and c.key.rpartition(".")[0] == group]


@pytest.mark.parametrize(
    "way", of_which_in_ci(["in this process"], ["in this process", "as a job"])
)
def test_how_a_training_was_run_is_in_its_receipt_and_changes_only_rounding(site, way):
    # These take hardware that a test has not. The same code records them for a stage, below.
    beyond = ("gpus", "gpu_model", "nodes")
    beyond += ("ranks", "setup", "container") * (way != "as a job")
    cases = [c for c in rounding_in("experiments.*.resources") if not c.key.endswith(beyond)]
    cases += rounding_in("experiments.*.train")
    changed = Run(
        site, config_with("own", cases), "train_e", as_jobs=["train"] * (way == "as a job")
    )
    require_recorded(changed.receipt("train"), cases)
    ours, usual = (
        torch.load(run.results / "e" / "last.pt", weights_only=True)["weights"]
        for run in (changed, site.usual("own"))
    )
    torch.testing.assert_close(ours, usual)


STAGES_RESOURCES = [
    "resources",
    "datasets.*.run[].resources",
    "experiments.*.run[].resources",
    "experiments.*(commands).resources",
    "experiments.*(commands).run[].resources",
]


@pytest.mark.parametrize("group", of_which_in_ci(STAGES_RESOURCES[-1:], STAGES_RESOURCES))
def test_how_a_stage_of_the_users_was_run_is_in_its_receipt(site, group):
    cases = rounding_in(group)
    target = "run_d" if group.startswith("datasets") else "run_e"
    changed = Run(site, config_with(cases[0].study, cases), target, as_jobs=["run"])
    require_recorded(changed.receipt("run"), cases)
    assert changed.bits("run") == site.usual(cases[0].study).bits("run")


def test_the_device_of_a_reconstruction_is_in_its_receipt(site):
    cases = rounding_in("datasets.*.prepare[](reconstruct)")
    require_recorded(
        Run(site, config_with("scan", cases), "prepare_d").receipt("reconstruct"), cases
    )


def test_every_rounding_setting_is_among_those_that_are_run():
    groups = [*STAGES_RESOURCES, "experiments.*.resources", "experiments.*.train"]
    groups += ["datasets.*.prepare[](reconstruct)"]
    run = [case for group in groups for case in rounding_in(group)]
    others = [case for case in CASES if case.effect == ROUNDING and case not in run]
    assert {case.key.rpartition(".")[2] for case in others} == {"batch_size"}
    assert {case.study for case in others} == set(MODELS.split())


FRAGMENT = {"id": "main", "url": "https://example.org/a.tar"}
REMOTE = {"origin": "https://example.org/repository"}
# A manifest's key: its value, and the stages whose keys that changes.
IN_A_DATASETS_MANIFEST = {
    "name": ("another", "run"),
    "fragments[].id": ("main.tar", "run"),
    "fragments[].url": ("https://example.org/b/a.tar", "download run"),
    "fragments[].type": ("archive", "decompress run"),
    "fragments[].size": (1, ""),
    "fragments[].limit": (1, ""),
    "fragments[].checksum": ({"md5": "a" * 32}, "download run"),
}
IN_A_MODELS_MANIFEST = {
    "name": ("another", "run"),
    "run": ("ls {source} {dataset} .", "run"),
    "git.origin": ("https://example.org/other", "download run"),
    "git.branch": ("other", "download run"),
    "git.tag": ("other", "download run"),
    "git.commit": ("a" * 40, "download run"),
    "env_vars": ({"MOOD": "b"}, "run"),
    "success": ("sh: true", "success"),
}


@pytest.mark.parametrize(
    ("kind", "table"),
    [(DatasetManifest, IN_A_DATASETS_MANIFEST), (ModelManifest, IN_A_MODELS_MANIFEST)],
    ids=["dataset", "model"],
)
def test_each_key_of_a_manifest_changes_the_keys_of_just_the_stated_stages(site, kind, table):
    def config(number, changes):
        command = "ls {source} {dataset} {config.model_name} {config.dataset_name}"
        manifests = {
            DatasetManifest: {"name": "d", "fragments": [dict(FRAGMENT)]},
            ModelManifest: {"name": "m", "git": dict(REMOTE), "run": command},
        }
        for key, value in changes.items():
            put(manifests[kind], key, value)
        data, model = (f"{kind.__name__} {number} {each.__name__}.json" for each in manifests)
        for file, manifest in zip((data, model), manifests.values(), strict=True):
            Path(file).write_text(json.dumps(manifest))
        return study_of({"sabath": data}, sabath=model)

    assert table.keys() == settings_of(kind).keys()
    usual = config(0, {})
    for number, (key, (value, stages)) in enumerate(table.items(), 1):
        changed = config(number, {key: value})
        assert site.stages_that_differ(usual, changed) == set(stages.split()), key
