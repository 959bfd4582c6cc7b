"""The words that sbatch is given, and the script, as real Snakemake makes them and bash runs it.

No cluster takes part: `sbatch` here writes its words down and runs the script on the spot.
"""

import os
import re
from itertools import pairwise

from tests import scans
from tests.project import LONGHAUL, Project
from tests.server import Server

ODD = """a'b"c $(touch ran) `touch ran` {d};%j\\&"""
COMMANDS = {
    "sbatch": 'printf "%s\\0" "$@" > words; cp "${@: -1}" script; bash "${@: -1}" >&2; echo 7',
    **dict.fromkeys(["squeue", "sacct", "sacctmgr", "sshare", "scontrol", "scancel", "sinfo"], ""),
}


def with_commands(folder, **others):
    """The environment in which they are found."""
    for name, text in (COMMANDS | others).items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


def test_names_and_text_stay_text_on_their_way_to_a_job(tmp_path):
    command = 'printf %s {params.v} > v; echo "$FROM_SETUP $SRUN_CPUS_PER_TASK" > told'
    resources = dict.fromkeys(["partition", "qos", "constraint", "gpu_model"], ODD)
    resources |= {"gpus": 1, "threads": 2, "sbatch": [f"--wckey={ODD}"]}
    resources["setup"] = "export FROM_SETUP=yes"
    run = [{"name": "a", "command": command, "params": {"v": ODD}, "resources": resources}]
    folder = tmp_path / ODD
    project = Project.create(folder, {"store": f"{ODD}/store", "experiments": {"e": {"run": run}}})
    doctor = with_commands(tmp_path, sbatch='printf "%s\\0" "$@" > tried')
    checked = project.attempt("doctor", "--profile", "slurm", "run_e", program=LONGHAUL, env=doctor)
    # Whichever build of torch this is, it has been asked.
    assert re.search(r"GPU +run e.a\n.*torch \d", checked.output), checked.output
    project.run("--profile", "slurm", "run_e", env=with_commands(tmp_path))

    assert (project.result("e/a/v").decode(), project.result("e/a/told")) == (ODD, b"yes 2\n")
    words = (folder / "words").read_text().split("\0")
    after = dict(pairwise(words))
    assert [after[flag] for flag in ("-p", "-C", "-D")] == [ODD, ODD, str(folder)]
    assert (after["-t"], after["--mem"]) == ("60", "4000")
    assert {f"--qos={ODD}", f"--wckey={ODD}", f"--gres=gpu:{ODD}:1"} <= set(words)
    # Only the script differs, and the folder of the command that the log is in.
    first, *tried = (folder / "tried").read_text().split("\0")
    differing = [ours for ours, its in zip(words, tried, strict=True) if ours != its]
    assert (first, differing) == ("--test-only", [after["--output"], words[-2]])
    # SLURM reads % and \ in this path, but not in the working folder that it puts before it.
    assert after["--output"].startswith(".snakemake/")
    assert not set("%\\") & set(after["--output"])
    assert not list(tmp_path.rglob("ran"))
    # SLURM keeps the script, and setup may export a token.
    assert "FROM_SETUP" not in (folder / "script").read_text()


def test_sbatch_is_told_nothing_that_would_override_the_users_variables(tmp_path):
    stages = [{"name": "a", "command": "true"}]
    project = Project.create(tmp_path / "study", {"experiments": {"e": {"run": stages}}})
    with (project.folder / "Snakefile").open("a") as snakefile:
        snakefile.write('rule mine:\n    output: "mine"\n    shell: "true"\n')
    # The user's own rule is refused, which ends the command without a wait for its status.
    sbatch = f'[[ $* == *rule_mine* ]] && echo "$@" > of_mine && exit 1; {COMMANDS["sbatch"]}'
    guessable = {"sinfo": "echo 'debug*'", "sacct": "echo last", "sacctmgr": "echo last"}
    env = with_commands(tmp_path, sbatch=sbatch, **guessable)
    env |= {"SBATCH_TIMELIMIT": "5", "SBATCH_MEM_PER_CPU": "1G", "SBATCH_NO_REQUEUE": "1"}
    run = project.attempt("--profile", "slurm", "run_e", "mine", env=env)

    words = set((project.folder / "words").read_text().split("\0"))
    assert "--job-name" in words, run.output
    assert not words & {"-p", "-A", "-t", "--mem", "--requeue"}
    assert not {"-p", "-A"} & set((project.folder / "of_mine").read_text().split())


def test_submit_downloads_and_its_script_does_the_rest_with_the_config_as_it_was(tmp_path):
    # The command's own script is left for the test to run.
    sbatch = f"[[ $* == *controller.sh* ]] && echo 5 && exit; {COMMANDS['sbatch']}"
    env = with_commands(tmp_path, sbatch=sbatch, scancel='echo "$@" >> cancelled')
    with Server() as server:
        url = server.serve("scan", scans.packed(scans.members()))
        project = Project.create(tmp_path / "study", scans.miniature({"url": url}))
        words = ("submit", "--profile", "slurm", "decompress_star")
        assert "Submitted as job 5" in project.run(*words, program=LONGHAUL, env=env).output
    assert [receipt["stage"] for receipt in project.receipts()] == ["download"]

    (project.folder / "config" / "config.yaml").write_text("not: [valid")
    (script,) = project.folder.glob(".snakemake/longhaul/submitted/*/controller.sh")
    run = project.run(script, program="sh", env=env | {"SLURM_JOB_ID": "4"})
    assert "The command has finished." in run.output
    assert len(project.receipts("decompress")) == 1
    assert (project.folder / "cancelled").read_text() == "5\n"
