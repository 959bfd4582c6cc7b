"""Checking out one commit of a git repository."""

import os
import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, model_validator

from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import address_fault, file_path, origin, public_address, text_fault
from longhaul.schema import Settings

COMMIT_DIGITS = 40
REMOTE_PROTOCOLS = ("https", "http", "ssh", "git")
# Set by git for its hooks. They would turn our commands on the user's own repository.
OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")

# Runs a command in an environment, and returns its exit code and what it printed.
Runner = Callable[[Sequence[str], Mapping[str, str]], tuple[int, str]]


def _check_url(url: str) -> str:
    url = url.strip()
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)(://|::)", url)
    if not url or url[0] == "-" or (scheme and scheme[1] not in (*REMOTE_PROTOCOLS, "file")):
        raise ValueError("is no repository. Write https://host/…, user@host:… or a folder's path")
    # In a malformed address the password could not be found, to keep it out of the store.
    is_ours_to_read = url.startswith(("https://", "http://", "file://"))
    if fault := address_fault(url) if is_ours_to_read else text_fault(url):
        raise ValueError(fault.removesuffix("."))
    if re.match(r"(ssh|git)://[^/@]*:(?![0-9]*(/|$))[^\]]*@", url):
        raise ValueError("holds a password, which git takes only for https. Remove it")
    return url


def _check_ref(ref: str) -> str:
    if text_fault(ref) or not re.fullmatch(r"(?![-+])[^\s:~^?*\[\\]+", ref):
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
    def _text_is_the_url(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given

    @property
    def is_pinned(self) -> bool:
        return len(self.commit or "") == COMMIT_DIGITS

    @property
    def folder(self) -> Path | None:
        """Where it lies, if on this machine. To git, a colon before any slash marks a host."""
        if self.url.startswith("file://"):
            return file_path(self.url)
        # Path.expanduser would raise for a user who does not exist.
        is_remote = re.match(r"[^/]*:", self.url)
        return None if is_remote else Path(os.path.expanduser(self.url)).absolute()

    @property
    def address(self) -> str:
        """With no password."""
        return public_address(self.url) if origin(self.url) else str(self.folder or self.url)


def local_commit(repository: Repository, label: str) -> str:
    """The commit that a repository on this machine names now."""
    folder, name = repository.folder, repository.commit or repository.ref or "HEAD"
    assert folder
    command = ["git", "-C", str(folder), "rev-parse", "--verify", "--quiet", f"{name}^{{commit}}"]
    # Or a plain folder would pass for the repository that holds it.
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
    """Make the new folder `target` a working copy, with submodules. Returns its commit."""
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
    # Not every server gives a commit alone, or a history cut short.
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
    environment = {k: v for k, v in os.environ.items() if k not in OF_ANOTHER_REPOSITORY}
    # A remote repository's submodules may not point at this machine's files.
    protocols = [*REMOTE_PROTOCOLS, *(["file"] if repository.folder else [])]
    settings = {"core.autocrlf": "false", "http.lowSpeedLimit": "1", "http.lowSpeedTime": "120"}
    if origin(repository.url) and repository.url != repository.address:
        # The password stays out of the working copy's own config.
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
