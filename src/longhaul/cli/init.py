"""Make a project: a config and profiles to edit, and a Snakefile that loads longhaul's rules."""

import argparse
import shlex
from collections.abc import Iterator
from pathlib import Path

from longhaul import SNAKEFILE, durable
from longhaul.errors import LonghaulError
from longhaul.paths import local_path

WORKFLOW = Path(SNAKEFILE).parent
# Snakemake looks for `--profile slurm` in the folder that it runs from, and not in profiles/.
LINKED_PROFILES = ("local", "slurm")

THIN_SNAKEFILE = """\
# The rules come from the installed longhaul, and are upgraded with it. Edit config/config.yaml.

from longhaul import SNAKEFILE


include: SNAKEFILE


rule default:
    default_target: True
    input:
        rules.all.input,
"""
GITIGNORE = "/.snakemake/\n/.venv/\n/results/\n/store/\n__pycache__/\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="new or not; no file in it is overwritten")


def run(args: argparse.Namespace) -> None:
    folder = local_path(args.folder)
    files = dict(_files())
    _check(folder, list(files))
    existing = [
        name for name, content in files.items() if not _write_if_absent(folder / name, content)
    ]
    existing += [name for name in LINKED_PROFILES if not _link(folder, name)]
    for name in existing:
        print(f"Kept your {folder / name} as it is.")
    if "Snakefile" in existing and b"longhaul" not in (folder / "Snakefile").read_bytes():
        print("That Snakefile does not load longhaul. installing.md shows the lines to add.")
    print(f"The project is in {folder}, and the manual in {WORKFLOW / 'docs'}. To start:")
    print(f"  cd {shlex.quote(str(folder))}\n  snakemake infer_ptychonn")
    print("For data and a model of your own, follow tutorial.md in the manual.")


def _files() -> Iterator[tuple[str, bytes]]:
    yield "Snakefile", THIN_SNAKEFILE.encode()
    yield ".gitignore", GITIGNORE.encode()
    for path in sorted([*WORKFLOW.glob("config/**/*"), *WORKFLOW.glob("profiles/**/*")]):
        # Markdown pages are left out: a copy would go out of date, and its links would break.
        if path.is_file() and path.suffix not in (".md", ".pyc"):
            yield path.relative_to(WORKFLOW).as_posix(), path.read_bytes()


def _check(folder: Path, names: list[str]) -> None:
    if not Path(SNAKEFILE).is_file():
        raise LonghaulError(f"{SNAKEFILE} is missing. Install longhaul again, with pip.")
    for parent in sorted({parent for name in names for parent in (folder / name).parents}):
        if _exists(parent) and not parent.is_dir():
            raise LonghaulError(f"{parent} is not a folder. Move it, or choose another place.")
    # Snakemake would use the new Snakefile instead of the existing workflow.
    if (other := folder / "workflow" / "Snakefile").exists() and not (
        folder / "Snakefile"
    ).exists():
        raise LonghaulError(
            f"{other} is a workflow already. Load longhaul there as a module, as "
            f"{WORKFLOW / 'docs' / 'installing.md'} shows, or choose another folder."
        )


def _write_if_absent(path: Path, content: bytes) -> bool:
    """Write the file unless it exists. Returns whether it now has this content."""
    if _exists(path):
        return path.is_file() and path.read_bytes() == content
    # Write atomically, or the next attempt would keep a truncated file as the user's own.
    with durable.replacing(path) as temporary:
        temporary.write_bytes(content)
    return True


def _link(folder: Path, name: str) -> bool:
    link, profile = folder / name, Path("profiles", name)
    if _exists(link):
        return link.resolve() == (folder / profile).resolve()
    try:
        link.symlink_to(profile)
    except OSError as error:
        print(f"{link} cannot be a link here ({error.strerror}). Write --profile {profile}.")
    return True


def _exists(path: Path) -> bool:
    return path.is_symlink() or path.exists()
