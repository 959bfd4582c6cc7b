import functools
import shutil
import subprocess
from http.server import SimpleHTTPRequestHandler

import pytest

from tests.server import Listener, dead_address
from tests.stages.bench import stage

READ = "cp {code}/version out; echo edited > {code}/version"


def git(folder, *words):
    settings = ["user.name=test", "user.email=test@example.org", "protocol.file.allow=always"]
    options = [word for setting in settings for word in ("-c", setting)]
    run = subprocess.run(["git", "-C", folder, *options, *words], check=True, capture_output=True)
    return run.stdout.decode().strip()


def commit(folder, version):
    if not folder.exists():
        git(folder.parent, "init", folder.name)
    (folder / "version").write_text(version)
    git(folder, "add", ".")
    git(folder, "commit", "-m", version)
    git(folder, "update-server-info")
    return git(folder, "rev-parse", "HEAD")


def seen(bench, repository, command=READ):
    bench.stages(stage("s", command, git=repository)).run()
    return bench.result("s/out")


def test_a_local_repository_is_known_by_its_commit(bench):
    first = commit(bench.folder / "repo", "1")
    git("repo", "tag", "-am", "one", "v1")
    assert seen(bench, "repo") == "1"
    commit(bench.folder / "repo", "2")
    assert seen(bench, "repo") == "2"
    for same in (
        {"ref": "v1"},
        {"commit": first[:8]},
        {"commit": first, "url": "https://a.invalid/b"},
    ):
        assert (seen(bench, {"url": "repo"} | same), bench.ran) == ("1", [])
    assert seen(bench, {"url": "repo", "commit": first}, READ + "; true") == "1"
    assert bench.ran == ["run e.s"]
    assert (
        "it has no v9" in bench.stages(stage("s", READ, git={"url": "repo", "ref": "v9"})).error()
    )


def test_submodules_come_with_it_and_need_no_network_later(bench):
    commit(bench.folder / "inner", "inner")
    commit(bench.folder / "repo", "1")
    git("repo", "submodule", "add", "../inner", "lib")
    commit(bench.folder / "repo", "2")
    command = [
        'mv "${TRACE%trace}"{inner,gone}',
        "git -C {code} submodule update --init",
        "cp {code}/lib/version out",
    ]
    assert seen(bench, "repo", command) == "inner"


class _Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def test_an_unpinned_address_is_held_to_its_first_commit_and_keeps_its_password(bench):
    commit(bench.folder / "repo", "1")
    with Listener(functools.partial(_Files, directory=bench.folder / "repo/.git")) as server:
        url = f"http://me:s3cret@127.0.0.1:{server.server_address[1]}/"
        assert seen(bench, url) == "1"
        second = commit(bench.folder / "repo", "2")
        assert (seen(bench, url), bench.ran) == ("1", [])
        shutil.rmtree(bench.store)
        assert seen(bench, url, READ + "; true") == "1"
        assert seen(bench, {"url": url, "commit": second}) == "2"
        message = bench.stages(stage("s", READ, git={"url": url, "ref": "gone"})).error()
    assert "run[0].git: git cannot get gone from http://127.0.0.1" in message
    stored = [path.read_bytes() for path in bench.store.rglob("*") if path.is_file()]
    assert not any(b"s3cret" in content for content in [*stored, message.encode()])


def test_planning_asks_no_server(bench):
    with dead_address() as url:
        assert bench.stages(stage("s", READ, git=url)).plan().run("e")
        assert "git cannot get the default branch" in bench.error()


@pytest.mark.parametrize(
    ("repository", "message"),
    [
        ("ftp://a.invalid/b", "is not a repository"),
        ({"url": "repo", "ref": "--all"}, "must be a branch or a tag"),
        ({"url": "repo", "commit": "main"}, "use ref"),
        (".", "cannot be read by git"),
    ],
)
def test_a_fault_in_the_settings_is_named(bench, repository, message):
    assert message in bench.stages(stage("s", READ, git=repository)).error()
