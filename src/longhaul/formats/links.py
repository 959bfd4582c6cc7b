"""Resolves the file names in HDF5 external links, the same way for planning and for jobs."""

import os
import posixpath
from urllib.parse import quote, urljoin

from longhaul.formats.signatures import is_hdf5
from longhaul.formats.spans import Span

# At most this many trailing parts of an absolute path are looked for beside the linking file.
MAX_PARTS = 32


def may_link(span: Span) -> bool:
    try:
        return is_hdf5(span)
    except OSError:
        return False


def candidates(name: str, target: str) -> list[str]:
    """Return the files that a link to `target` in the file `name` may mean, best first.

    `name` is a member's path within its source, a URL in a list, or the absolute path of a local
    file. Only a local file can link to an absolute path.
    """
    parts = target.replace("\\", "/").split("/")
    is_absolute = len(parts) > 1 and (not parts[0] or parts[0].endswith(":"))
    # Files get copied away from where they were written, so also try the path's suffixes.
    starts = range(1, len(parts))[-MAX_PARTS:] if is_absolute else [0]
    tails = ["/".join(parts[n:]) for n in starts]
    if name.startswith(("http://", "https://")):
        return [urljoin(name, f"./{tail}") for each in tails for tail in (quote(each), each)]
    if not os.path.isabs(name):
        return [posixpath.normpath(posixpath.join(posixpath.dirname(name), t)) for t in tails]
    folders = (os.path.realpath(os.path.dirname(name)), os.path.dirname(os.path.realpath(name)))
    beside = [os.path.normpath(os.path.join(folder, t)) for folder in folders for t in tails]
    return [target] * os.path.isabs(target) + beside
