"""Checks out one commit of a git repository."""

import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, model_validator

from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import (
    address_problem,
    file_path,
    origin,
    public_address,
    text_problem,
)
from longhaul.schema import Settings

COMMIT_DIGITS = 40
REMOTE_PROTOCOLS = ("https", "http", "ssh", "git")
# git sets these for its hooks. They would point our commands at the user's own repository.
REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")

# Runs a command in an environment, and returns its exit code and what it printed.
Runner = Callable[[Sequence[str], Mapping[str, str]], tuple[int, str]]


def _check_url(url: str) -> str:
    url = url.strip()
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)(://|::)", url)
    if not url or url[0] == "-" or (scheme and scheme[1] not in (*REMOTE_PROTOCOLS, "file")):
        raise ValueError("is not a repository. Write https://host/…, user@host:… or a local path")
    # Reject a malformed URL: its password could not be found and kept out of the store.
    is_standard_url = url.startswith(("https://", "http://", "file://"))
    if problem := address_problem(url) if is_standard_url else text_problem(url):
        raise ValueError(problem.removesuffix("."))
    if re.match(r"(ssh|git)://[^/@]*:(?![0-9]*(/|$))[^\]]*@", url):
        raise ValueError("holds a password, which git takes only for https. Remove it")
    return url


def _check_ref(ref: str) -> str:
    if text_problem(ref) or not re.fullmatch(r"(?![-+])[^\s:~^?*\[\\]+", ref):
        raise ValueError(f"must be a branch or a tag, not {ref!r}")
    return ref


def _check_commit(commit: str) -> str:
    if not re.fullmatch(rf"[0-9a-f]{{7,{COMMIT_DIGITS}}}", digits := commit.strip().lower()):
        raise ValueError(
            f"must be 7 to {COMMIT_DIGITS} hexadecimal digits, not {commit!r}. For a branch or a "
            "tag, use ref"
        )
    return digits


class Repository(Settings):
    url: Annotated[str, AfterValidator(_check_url)]
    ref: Annotated[str, AfterValidator(_check_ref)] | None = None
    commit: Annotated[str, AfterValidator(_check_commit)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @property
    def is_pinned(self) -> bool:
        return len(self.commit or "") == COMMIT_DIGITS

    @property
    def folder(self) -> Path | None:
        """The path, if the repository is local. To git, a colon before any slash means a host."""
        if self.url.startswith("file://"):
            return file_path(self.url)
        # Path.expanduser would raise for a user who does not exist.
        is_remote = re.match(r"[^/]*:", self.url)
        return None if is_remote else Path(os.path.expanduser(self.url)).absolute()

    @property
    def address(self) -> str:
        """The URL without its password."""
        return public_address(self.url) if origin(self.url) else str(self.folder or self.url)


def local_commit(repository: Repository, label: str) -> str:
    """Return the commit that a local repository's `commit`, `ref` or HEAD resolves to now."""
    folder, name = repository.folder, repository.commit or repository.ref or "HEAD"
    assert folder
    command = ["git", "-C", str(folder), "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}"]
    # Otherwise git would take a plain folder for the repository that contains it.
    environment = _environment(repository) | {
        "GIT_CEILING_DIRECTORIES": os.path.dirname(os.path.realpath(folder))
    }
    try:
        found = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise no_git(label) from None
    if found.returncode:
        cause = _cause(found.stderr) or f"it has no {name}"
        raise LonghaulError(f"{label}: {folder} cannot be read by git: {cause}. Correct that.")
    return found.stdout.strip()


def check_out(repository: Repository, target: Path, label: str, run: Runner) -> str:
    """Check out the repository and its submodules in the new folder `target`. Return the commit."""
    environment, commit = _environment(repository), repository.commit

    def git(*words: str, may_fail: bool = False) -> str | None:
        code, output = run(["git", "-C", str(target), *words], environment)
        if code and not may_fail:
            cause = _cause(output.replace(repository.url, repository.address))
            raise LonghaulError(
                f"{label}: git cannot get {commit or repository.ref or 'the default branch'} from "
                f"{repository.address}: {cause}. Check the url, the commit or ref, and your access."
            )
        return None if code else output

    target.mkdir(parents=True)
    git("init", "--quiet")
    git("remote", "add", "origin", repository.address)
    # Not every server allows a shallow fetch, or fetching a commit by its hash.
    wanted = commit or repository.ref or "HEAD"
    if git("fetch", "--quiet", "--depth=1", "origin", wanted, may_fail=True) is None:
        git("fetch", "--quiet", "origin", "+refs/*:refs/fetched/*" if commit else wanted)
    git("checkout", "--quiet", "--detach", f"{commit or 'FETCH_HEAD'}^{{commit}}", "--")
    git("submodule", "--quiet", "update", "--init", "--recursive")
    return str(git("rev-parse", "HEAD")).split()[-1]


def no_git(label: str) -> LonghaulError:
    return LonghaulError(
        f"{label} needs git, which is not on PATH. Install it, or load its module."
    )


def _environment(repository: Repository) -> dict[str, str]:
    environment = {k: v for k, v in os.environ.items() if k not in REPOSITORY_VARIABLES}
    # A remote repository's submodules must not point at local files.
    protocols = [*REMOTE_PROTOCOLS, *(["file"] if repository.folder else [])]
    settings = {"core.autocrlf": "false", "http.lowSpeedLimit": "1", "http.lowSpeedTime": "120"}
    if origin(repository.url) and repository.url != repository.address:
        # Pass the password by insteadOf, to keep it out of the working copy's config.
        private, public = ("/".join(u.split("/")[:3]) for u in (repository.url, repository.address))
        settings[f"url.{private}/.insteadOf"] = f"{public}/"
    first = int(environment.get("GIT_CONFIG_COUNT") or 0)
    for number, (key, value) in enumerate(settings.items(), first):
        environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return environment | {
        "GIT_CONFIG_COUNT": str(first + len(settings)),
        "GIT_ALLOW_PROTOCOL": ":".join(protocols),
        "GIT_TERMINAL_PROMPT": "0",
        "LC_ALL": "C",
    }


def _cause(output: str) -> str:
    lines = re.findall(r"^(?:fatal|error): (.*)", output, re.MULTILINE) or output.splitlines()
    return re.sub(r"://[^/\s]*@", "://", next(iter(lines), "")).rstrip(".")
