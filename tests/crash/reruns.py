"""Repeats one command until it has nothing left to do, and compares it with an unbroken run."""

import json
import os
import re
import signal
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from longhaul import durable
from longhaul.report import manifest
from tests.crash.faults import CONTROLLER, InjectionPoints
from tests.crash.miniature import TARGETS, essence, files_in, is_hidden, kind_of, project_in
from tests.processes import has_ended
from tests.project import LONGHAUL, Run

INJECTOR = str(Path(__file__).with_name("fault_injection"))
STUCK_AFTER_S = 900
REPORT = (manifest.PAGE, manifest.EVENTS, manifest.TIMINGS)
NO_ROOM = re.compile(
    r": (No space left on device|Disk quota exceeded|File too large)\. (Free|Raise the limit) "
)


def fault_env(folder, faults=None):
    """Environment variables that inject these faults into changes to files under `folder`."""
    (folder / "faults").mkdir(parents=True)
    if faults is not None:
        by_actor = defaultdict(list)
        for number, fault in enumerate(faults):
            entry = asdict(fault) | fault.point._asdict() | {"number": number, "point": None}
            by_actor[fault.point.actor].append(entry)
        (folder / "faults" / "faults.json").write_text(json.dumps(by_actor))
    path = os.pathsep.join(filter(None, [INJECTOR, os.environ.get("PYTHONPATH")]))
    env = {"FAULTS_DIR": str(folder / "faults"), "PYTHONPATH": path}
    return env | {"PYTHONFAULTHANDLER": "1", "PYTHONHASHSEED": "0"}


def recorded(env, name):
    path = Path(env["FAULTS_DIR"], name)
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, lines))


class Unbroken:
    """A run without faults, in plainly named folders."""

    def __init__(self, folder, config):
        self.config, self.project = config, project_in(folder, config, "project", "store")
        env = fault_env(folder)
        self.project.run(*TARGETS, "--cores", "1", env=env)
        store, results = self.project.store, self.project.results
        self.outputs, self._kinds = {}, {CONTROLLER: "planning"}
        for path in store.glob("*/*/receipt.json"):
            receipt, task = json.loads(path.read_text()), _task(path)
            self.outputs[task] = {name: essence(path.parent / name) for name in receipt["outputs"]}
            self._kinds[task] = kind_of(receipt)
        shown = [name for name in files_in(results) if not is_hidden(name)]
        self.results = {name: essence(results / name) for name in shown}
        self.points = InjectionPoints(recorded(env, "trace"), self.kind)

    def kind(self, actor):
        return self._kinds.get(actor, actor.partition("/")[0])


class Reruns:
    def __init__(self, unbroken, project, env, cores=1):
        self.project, self._unbroken, self._env, self._cores = project, unbroken, env, cores
        self.injected = []  # the faults that took effect
        self.errors, self.waits, self.resumed = [], 0, set()
        self._commands, self._receipts = [], {}

    def run_until_done(self, random=None, timed_kills=0):
        """`timed_kills` come from outside, at random times."""
        last_s = 5.0
        try:
            while True:
                is_timed = timed_kills and random.random() < 0.3
                is_calm, began_s = not self._is_any_at_work(), time.monotonic()
                command = self._start()
                if is_timed and not command.ends_within(random.uniform(0, 1.2 * last_s)):
                    timed_kills -= command.kill(random.choice(["job", "controller", "both"]))
                assert command.ends_within(STUCK_AFTER_S), command.output
                last_s = last_s if is_timed else time.monotonic() - began_s
                self._check_exit(command)
                self._check_what_is_there()
                if command.run.did_nothing and is_calm:
                    break
                if command.run.code == 0:
                    self._let_orphans_end()
        finally:
            for command in self._commands:
                command.end()
            with Path(self._env["FAULTS_DIR"], "output.txt").open("a") as stream:
                print(*(command.output for command in self._commands), sep="\n$\n", file=stream)
        self._count_faults()

    def check_all_is_there(self):
        self._check_what_is_there()
        assert set(map(_task, self._receipts)) == self._unbroken.outputs.keys()
        results, expected = self.project.results, self._unbroken.results
        assert files_in(results) == files_in(self._unbroken.project.results)
        assert {name: essence(results / name) for name in expected} == expected

    def check_gc_removes_leftovers(self):
        """What a kill leaves in the store, gc removes."""
        self.project.run("gc", "--yes", program=LONGHAUL)
        ours, theirs = (
            {name for name in files_in(each.store) if not name.startswith(("locks/", "names/"))}
            for each in (self.project, self._unbroken.project)
        )
        # A hidden draft beside a frozen copy of code goes with that copy.
        ours = {name for name in ours if not (name.startswith("code/") and is_hidden(name))}
        assert not ours - theirs

    def _start(self):
        words = (*TARGETS, "--cores", str(self._cores), "--keep-going")
        process = self.project.start(*words, env=self._env)
        self._commands.append(_Command(process, self._env, self._release))
        return self._commands[-1]

    def _is_any_at_work(self):
        return any(command.reader.is_alive() for command in self._commands)

    def _release(self):
        for hold in Path(self._env["FAULTS_DIR"]).glob("held-*"):
            hold.unlink(missing_ok=True)

    def _let_orphans_end(self):
        give_up_at_s = time.monotonic() + STUCK_AFTER_S
        while self._is_any_at_work():
            assert time.monotonic() < give_up_at_s
            self._release()
            time.sleep(0.05)

    def _injected_into(self, command):
        injected = [
            b for b in recorded(self._env, "injected") if b["controller"] == command.process.pid
        ]
        return injected + command.timed

    def _check_exit(self, command):
        """Only an injected fault may stop a command, and a full disk must be named as the cause."""
        if command.run.code != -signal.SIGKILL:
            command.reader.join(STUCK_AFTER_S)
        run, effects = command.run, [each["effect"] for each in self._injected_into(command)]
        if run.code == -signal.SIGKILL:
            assert {"controller", "both"} & {*effects}, run.output
        elif run.code != 0:
            failed = set(
                re.findall(r"^Error in rule \w+:\n(?:.*\n)*? +jobid: (\d+)", run.output, re.M)
            )
            assert 0 < len(failed) <= len(effects), run.output
            assert "job" in effects or command.errors, run.output
        assert len(command.errors) <= effects.count("full"), run.output

    def _count_faults(self):
        for command in self._commands:
            output, injected = command.run.output, self._injected_into(command)
            assert not re.search("Traceback|Fatal Python error|Exception ignored", output), output
            assert all(map(NO_ROOM.search, command.errors)), output
            self.errors += command.errors
            self.waits += "Waiting for" in output
            # Two jobs may both aim at one controller, or at one that has just ended.
            fatal = [each for each in injected if each["effect"] in ("controller", "both")]
            landed = [each for each in injected if each not in fatal]
            landed += fatal[: command.run.code == -signal.SIGKILL]
            self.injected += [
                each | {"kind": self._unbroken.kind(each["actor"])} for each in landed
            ]

    def _check_what_is_there(self):
        """Every finished task is right at any moment, and is never changed or run again."""
        for path, content in self._receipts.items():
            assert path.read_bytes() == content, f"{path} was made twice"
        for path in set(self.project.store.glob("*/*/receipt.json")) - self._receipts.keys():
            self._receipts[path] = path.read_bytes()
            self._check_task(path, json.loads(self._receipts[path]))
        for name, expected in self._unbroken.results.items():
            with suppress(FileNotFoundError):
                found = essence(self.project.results / name)
                # Until the end, the report may tell of only some experiments.
                assert found == expected or name.startswith(REPORT), name

    def _check_task(self, path, receipt):
        found = {name: essence(path.parent / name) for name in receipt["outputs"]}
        assert found == self._unbroken.outputs[_task(path)], path
        for name, output in receipt["outputs"].items():
            assert durable.file_digest(path.parent / name) == output["sha256"], (path, name)
        saved = 0
        # A plain download counts from zero once its file is whole, and fetches nothing.
        for row in receipt["run"]["allocations"] if kind_of(receipt) != "download" else ():
            if row["unit"]:
                assert row["done_before"] >= saved, f"{path}: saved work was lost"
                saved = row["done_after"]
                self.resumed |= {kind_of(receipt)} if row["done_before"] else set()


class _Command:
    """Its output is read until its last job has ended, which may be long after itself."""

    def __init__(self, process, env, on_waiting):
        self._env = env
        self.process, self.output, self.timed = process, "", []
        self.reader = threading.Thread(target=self._read, args=[on_waiting], daemon=True)
        self.reader.start()

    def _read(self, on_waiting):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line
                if "Waiting for" in line:
                    on_waiting()

    @property
    def run(self):
        return Run(self.process.returncode, self.output)

    @property
    def errors(self):
        return re.findall(r"^Error: (.*)$", self.output, re.MULTILINE)

    def ends_within(self, seconds):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode is not None

    def kill(self, effect):
        """Whether there was still anything to kill."""
        pid = self.process.pid
        started = [job for job in recorded(self._env, "jobs") if job["controller"] == pid]
        try:
            # The id of a job that has ended may have been reused, but not within this group.
            jobs = [j for j in started if not has_ended(j["pid"]) and os.getpgid(j["pid"]) == pid]
            job = jobs[0] if jobs else {"pid": pid, "actor": CONTROLLER}
            effect = effect if jobs else "controller"
            os.kill({"job": job["pid"], "controller": pid, "both": -pid}[effect], signal.SIGKILL)
        except ProcessLookupError:
            return False
        self.timed.append(
            {"actor": job["actor"], "moment": "timed", "file": None, "effect": effect}
        )
        return True

    def end(self):
        if self.reader.is_alive():
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _task(receipt_path):
    return "/".join(receipt_path.parts[-3:-1])
