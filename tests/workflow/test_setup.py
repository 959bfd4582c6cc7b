"""`resources.setup` in a local run. test_remote.py and cluster/test_script.py have the others."""

from tests.project import Project


def test_a_local_job_runs_after_its_setup_and_stops_if_that_fails(tmp_path):
    good = {"name": "a", "command": 'echo "$WORD $(umask)" > said'}
    bad = {"name": "a", "command": "true", "resources": {"setup": ["ls absent", "touch went_on"]}}
    config = {
        "resources": {"setup": ["module load cuda/12.6", "export WORD='it'\\''s'", "umask 027"]},
        "experiments": {"good": {"run": [good]}, "bad": {"run": [bad]}},
    }
    project = Project.create(tmp_path / "it's $HOME", config)
    # Bash takes this for the site's `module` function.
    site = {"BASH_FUNC_module%%": '() { echo "loaded $2"; }'}
    run = project.attempt("run_good", "run_bad", "--keep-going", env=site)

    assert project.result("good/a/said") == b"it's 0027\n"
    assert "loaded cuda/12.6" in run.output
    (receipt,) = project.receipts()
    assert receipt["run"]["setup_sha256"]
    assert "run bad.a: a line of resources.setup failed" in run.error
    assert "cannot access 'absent'" in run.output
    assert not (project.folder / "went_on").exists()
