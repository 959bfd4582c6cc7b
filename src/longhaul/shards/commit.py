"""Replacing a manifest beside other writers, with no lock, and with no update lost.

A writer creates an empty draft, deletes all other drafts, reads the manifest, fills its draft
and renames it over the manifest. Of two writers that overlap, the later to create its draft sees
the other's. So either that one was renamed before the manifest was read, or it is gone, its
rename fails, and its writer starts again. A killed writer leaves only a draft, which stops nobody.
"""

import os
import random
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.shards.format import MANIFEST_NAME

DRAFT_SUFFIX = ".draft"
ATTEMPTS = 100
LONGEST_PAUSE_S = 5.0


def commit(folder: Path, revise: Callable[[], str]) -> None:
    """Make the manifest what `revise` returns. It reads the one in force, and may run again."""
    for attempt in range(ATTEMPTS):
        began_s = time.monotonic()
        if _attempt(folder, revise):
            durable.flush(folder)
            return
        # Not the global generator: scripts seed that, and two writers would pause alike.
        longest_s = min((time.monotonic() - began_s) * 2 ** (attempt + 1), LONGEST_PAUSE_S)
        time.sleep(random.SystemRandom().uniform(0, longest_s))
    raise LonghaulError(f"{folder} is kept busy by other writers. Try again with fewer at once.")


def void_drafts(folder: Path, but: Path | None = None) -> None:
    """Make every commit that is under way start again."""
    for name in os.listdir(folder):
        if name.startswith(".manifest-") and name.endswith(DRAFT_SUFFIX) and folder / name != but:
            (folder / name).unlink(missing_ok=True)


def _attempt(folder: Path, revise: Callable[[], str]) -> bool:
    draft = folder / f".manifest-{uuid.uuid4().hex}{DRAFT_SUFFIX}"
    draft.touch(exist_ok=False)
    try:
        void_drafts(folder, but=draft)
        text = revise()
        try:
            # This mode does not bring a deleted draft back.
            with draft.open("r+", encoding="utf-8") as stream:
                stream.write(text)
            durable.flush(draft)
            draft.replace(folder / MANIFEST_NAME)
        except OSError:
            # On NFS, a file that another node has deleted gives other errors than "not found".
            if draft.name in os.listdir(folder):
                raise
            return False
        return True
    finally:
        draft.unlink(missing_ok=True)
