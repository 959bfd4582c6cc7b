"""Finds the control groups whose limits apply to this process."""

from collections.abc import Iterator
from pathlib import Path

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def folders(controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the cgroup version and folder of this process's group and of each of its ancestors.

    SLURM and systemd set limits on an ancestor, and a container sees only its own level. So some
    of the folders may not exist.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, own_path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, root = (1, CGROUPS / controller) if controllers else (2, CGROUPS)
            for group in (path := Path(own_path.lstrip("/")), *path.parents):
                yield version, root / group
