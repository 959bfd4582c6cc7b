"""The real workflow through kills and full disks. Run with -s to see which faults were injected."""

import itertools
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.crash.faults import BOUNDARIES, OTHER_MOMENTS
from tests.crash.miniature import KINDS, project_in
from tests.crash.reruns import Reruns, fault_env

LEAST_KILLS, LEAST_WAITS, MOST_PASSES = 300, 10, 12
RESUMING = {"list", "reference", "decompress", "simulate", "reconstruct", "prepare", "shard"}
RESUMING |= {"train", "infer", "run"}
FORKING = ("prepare", "shard")
# These run beside the way to the model, so that one command can take several kills.
BESIDE = ("download", "list", "git", "reference", "simulate", "run", "success")
# A file from each library that does its own writing.
LIBRARIES = [
    ("prepare", ".h5"),
    ("infer", "predictions.h5"),
    ("infer", ".png"),
    ("infer", ".tif"),
    ("train", "checkpoint.pt"),
    ("train", "model.pt"),
    ("reconstruct", ".npz"),
    ("simulate", ".npy"),
    ("git", ".tar"),
    ("publish", "model.pt"),
]


def run_through(unbroken, folder, faults, random=None, timed_kills=0, cores=1):
    env = fault_env(folder, faults)
    reruns = Reruns(unbroken, project_in(folder, unbroken.config), env, cores)
    reruns.run_until_done(random, timed_kills)
    reruns.check_all_is_there()
    reruns.check_gc_removes_leftovers()
    shutil.rmtree(folder)
    return reruns


def shown(passes):
    """All faults that took effect, after printing them by kind of job and moment."""
    injected = [fault for reruns in passes for fault in reruns.injected]
    counts = Counter((fault["kind"], fault["moment"]) for fault in injected)
    moments = sorted({moment for _, moment in counts})
    print("\n" + " " * 12, *moments, sep="  ")
    for kind in (*KINDS, "planning"):
        print(f"{kind:12}", *(f"{counts[kind, m]:{len(m)}}" for m in moments), sep="  ")
    points = {(fault["actor"], fault["moment"], fault["file"]) for fault in injected}
    print(
        f"{len(injected)} faults at {len(points)} points:",
        dict(Counter(b["effect"] for b in injected)),
    )
    print(sum(each.waits for each in passes), "commands waited for a job that was at work.")
    return injected


def not_hit(passes, moments):
    hit = {(fault["kind"], fault["moment"]) for reruns in passes for fault in reruns.injected}
    return [pair for pair in itertools.product(KINDS, moments) if pair not in hit]


def test_a_kill_or_a_full_disk_in_each_kind_of_job_costs_nothing(unbroken, tmp_path, random):
    points, moments = unbroken.points, itertools.cycle(BOUNDARIES)
    faults = [points.kill(random, kind, [next(moments)]) for kind in KINDS]
    faults += [points.kill_of_the_controller(random, "rename")]
    faults += [points.refusal(random, "decompress", ["flush"])]
    faults += [points.refusal(random, "run", ["rename"])]
    faults += [points.short_write(random, *library) for library in LIBRARIES[:2]]
    reruns = run_through(unbroken, tmp_path / "pass", faults, random, timed_kills=1)
    kills = [fault for fault in shown([reruns]) if fault["effect"] != "full"]
    assert {fault["kind"] for fault in kills} >= {*KINDS}
    assert {fault["moment"] for fault in kills} >= {*BOUNDARIES}
    assert {fault["effect"] for fault in kills} == {"job", "controller", "both"}
    assert any("predictions.h5: File too large" in error for error in reruns.errors)


@pytest.mark.acceptance
def test_hundreds_of_kills_leave_nothing_lost_wrong_or_stuck(unbroken, tmp_path, random):
    points, seed = unbroken.points, random.random()

    def one_pass(number, cores, pairs):
        random = Random(f"{seed} {number}")
        faults = [points.kill(random, kind, [moment]) for kind, moment in pairs]
        for kind in KINDS if cores == 1 else ():
            faults.append(points.kill(random, kind, OTHER_MOMENTS))
            faults.append(points.kill(random, kind, ["open", "rename"], delayed=True))
        moments = (*BOUNDARIES, "open", "delete")
        faults += [points.kill_of_the_controller(random, moment) for moment in moments]
        return run_through(unbroken, tmp_path / str(number), faults, random, 12 // cores, cores)

    pairs = [*itertools.product(KINDS, BOUNDARIES)]
    pairs += itertools.product(BESIDE, (*BOUNDARIES, "open", "delete"))
    # The task is done, and Snakemake has yet to learn of it.
    pairs += itertools.product(KINDS, ["exit"])
    with ThreadPoolExecutor(2) as workers:
        passes = list(workers.map(one_pass, range(2), [1, 1], [pairs] * 2))
    # With two cores, jobs run side by side and fork their workers.
    while len(passes) < MOST_PASSES:
        pairs = [*not_hit(passes, BOUNDARIES), *itertools.product(FORKING, BOUNDARIES)]
        passes.append(one_pass(len(passes), 2, pairs))
        is_enough = sum(len(each.injected) for each in passes) >= LEAST_KILLS
        is_enough &= sum(each.waits for each in passes) >= LEAST_WAITS
        if is_enough and not not_hit(passes, BOUNDARIES):
            break

    kills = shown(passes)
    assert len(kills) >= LEAST_KILLS
    assert not not_hit(passes, BOUNDARIES)
    assert {kill["moment"] for kill in kills} == {*BOUNDARIES, *OTHER_MOMENTS, "timed"}
    assert (
        min(sum(k["effect"] == effect for k in kills) for effect in ("job", "controller", "both"))
        >= 30
    )
    assert sum(kill["file"] is None for kill in kills) >= 15  # from outside, by the clock alone
    assert sum(reruns.waits for reruns in passes) >= LEAST_WAITS
    assert set().union(*(reruns.resumed for reruns in passes)) >= RESUMING


@pytest.mark.acceptance
def test_a_full_disk_anywhere_is_one_error_and_costs_nothing(unbroken, tmp_path, random):
    points = unbroken.points
    refusals = [
        points.refusal(random, kind, moments)
        for kind in KINDS
        for moments in (["flush"], ["rename"], ["open", "link", "make folder"])
    ]
    writes = [points.short_write(random, kind) for kind in KINDS]
    writes += [points.short_write(random, *library) for library in LIBRARIES]
    with ThreadPoolExecutor(2) as workers:
        folders = (tmp_path / "refusals", tmp_path / "writes")
        passes = list(workers.map(run_through, [unbroken] * 2, folders, (refusals, writes)))
    assert {fault["kind"] for fault in shown(passes)} == {*KINDS}
    for _, ending in LIBRARIES:
        assert any(f"{ending}: File too large" in error for error in passes[1].errors), ending


@pytest.mark.acceptance
@pytest.mark.parametrize(("projects", "kills"), [(1, 0), (2, 1)])
def test_two_controllers_on_one_store_do_each_task_once(
    unbroken, tmp_path, random, projects, kills
):
    faults = [unbroken.points.kill(random, kind, BOUNDARIES) for kind in KINDS * kills]
    env = fault_env(tmp_path, faults)
    made = [project_in(tmp_path, unbroken.config, f"project {n}") for n in range(projects)]
    passes = [Reruns(unbroken, project, env) for project in (made[0], made[-1])]
    with ThreadPoolExecutor(2) as workers:
        list(workers.map(Reruns.run_until_done, passes))
    for reruns in passes:
        reruns.check_all_is_there()
    assert len(shown(passes)) >= len(faults) / 2
    assert any(reruns.waits for reruns in passes)
    if not kills:
        assert {len(receipt["run"]["allocations"]) for receipt in made[0].receipts()} == {1}
