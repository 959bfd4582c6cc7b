"""Whatever has happened to a project, its results are those of a fresh one with its config."""

import os
import random
import shutil
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import yaml
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from longhaul.errors import LonghaulError
from tests.maintenance.site import Site

# A level of 0 makes its stage, step or condition fail.
FIRST = dict.fromkeys(("n", "code", "gain", "data", "dark", "step", "epochs", "bound"), 1)
FOLDERS = {"run_e": "e", "export_d": "d.export", "infer_m": "m"}
TARGETS = st.sampled_from(sorted(FOLDERS))
# They hold times, or a random draw.
UNCOMPARED = ("history.csv", "reference.json", "drawn.txt")
USERS = ["results/e/notes.txt", "results/e/sum/plot.png", "results/m/best.pt", "results/a.html"]
USERS += ["store/code/mine/a.py", "store/trash/a.tex", "store/run/notes.txt", "store/parts/v2/a.h5"]


def write(folder, levels):
    """The config, and the files that it names."""
    draw = {"name": "draw", "command": "date +%N > drawn.txt"}
    total = {
        "name": "sum",
        "command": "test {params.n} != 0; cp {stages.draw}/drawn.txt .; "
        f'echo {{params.n}} "$G" | cat - {{code}}/code.txt "{folder}/dark.txt" > sum.txt',
        "params": {"n": levels["n"]},
        "env": {"G": "$GAIN"},
        "code": "code.txt",
        "success": [{"sh": f"test {levels['bound']} != 0"}],
    }
    dataset = {
        "files": {"x": {"path": "x.npy"}},
        "fields": {"frames": {"file": "x"}},
        "prepare": ["steps.py:scale"],
        "split": {"by": "range", "train": [0, 4], "val": [4, 6]},
    }
    model = {"name": "torch.nn:Linear", "params": {"in_features": 2, "out_features": 2}}
    train = {"epochs": levels["epochs"] + 1, "device": "cpu"}
    experiments = {
        "e": {"run": [draw, total]},
        "m": {"dataset": "d", "model": model | {"target": "frames"}, "train": train},
    }
    config = {"datasets": {"d": dataset}, "experiments": experiments}
    (folder / "config/config.yaml").write_text(yaml.safe_dump(config))
    np.save(folder / "x.npy", np.arange(24, dtype="f4").reshape(6, 2, 2) + levels["data"])
    (folder / "steps.py").write_text(f"def scale(values): return values * (1 / {levels['step']})")
    for name in ("code", "dark"):
        (folder / f"{name}.txt").write_text(str(levels[name]))


def outcome(site, levels, target):
    """Whether the command succeeds, and what it leaves in its folder of results."""
    try:
        with mock.patch.dict(os.environ, GAIN=str(levels["gain"])):
            site.make(target)
    except LonghaulError:
        has_failed = True
    else:
        has_failed = False
    folder = site.results / FOLDERS[target]
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return has_failed, {
        str(path.relative_to(site.folder)): None if path.name in UNCOMPARED else path.read_bytes()
        for path in files
    }


@cache
def fresh(levels, target):
    with tempfile.TemporaryDirectory() as folder:
        site = Site.create(Path(folder), {})
        write(site.folder, dict(levels))
        return outcome(site, dict(levels), target)


class Life(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.site = Site.create(Path(tempfile.mkdtemp()), {})
        self.levels, self.mine = dict(FIRST), []

    def teardown(self):
        shutil.rmtree(self.site.folder)

    @initialize()
    def start(self):
        write(self.site.folder, self.levels)
        for target in FOLDERS:
            self.ask(target)

    def ask(self, target):
        has_failed, files = outcome(self.site, self.levels, target)
        assert [(self.site.folder / name).read_text() for name in self.mine] == self.mine
        files = {name: content for name, content in files.items() if name not in self.mine}
        assert (has_failed, files) == fresh(tuple(self.levels.items()), target)
        if target == "run_e":
            assert len({path.read_text() for path in self.site.results.rglob("drawn.txt")}) == 1

    @rule(name=st.sampled_from(sorted(FIRST)), level=st.integers(0, 2))
    def edit(self, name, level):
        self.levels[name] = level
        write(self.site.folder, self.levels)
        is_of_the_data = name in ("data", "step", "epochs")
        for target in ("export_d", "infer_m") if is_of_the_data else ("run_e",):
            self.ask(target)

    @rule(where=st.sampled_from(["store", "results"]), seed=st.integers(0, 99), asked=TARGETS)
    def purge(self, where, seed, asked):
        """A third of its files, as by their age."""
        pick = random.Random(seed)
        for path in sorted((self.site.folder / where).rglob("*"), key=lambda path: path.name[:6]):
            is_mine = str(path.relative_to(self.site.folder)) in self.mine
            if (
                path.is_file()
                and path.name != ".longhaul.json"
                and not is_mine
                and pick.random() < 1 / 3
            ):
                path.unlink()
        self.ask(asked)

    @rule(stage=st.sampled_from(["draw", "sum"]), is_copy_kept=st.booleans())
    def delete_a_stage(self, stage, is_copy_kept):
        for folder in self.site.store.glob(f"run/e.{stage}-*"):
            shutil.rmtree(folder)
        for path in () if is_copy_kept else self.site.results.glob(f"e/{stage}/*.txt"):
            path.unlink()
        self.ask("run_e")

    @rule(options=st.sampled_from([(), ("--unfinished",)]), asked=TARGETS)
    def gc(self, options, asked):
        self.site.says("gc", "--yes", *options)
        self.ask(asked)

    @rule(name=st.sampled_from(USERS), asked=TARGETS)
    def add_a_file_of_the_users(self, name, asked):
        (path := self.site.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
        self.mine.append(name)
        self.ask(asked)


TestAnyOrder = Life.TestCase
# LONGHAUL_TEST_LIVES=100 for a long search.
TestAnyOrder.settings = settings(
    max_examples=int(os.environ.get("LONGHAUL_TEST_LIVES", 3)), stateful_step_count=15
)
