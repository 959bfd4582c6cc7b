"""Replaces a manifest safely among concurrent writers, without locks or lost updates.

A writer creates an empty draft, deletes all other drafts, reads the manifest, fills its draft and
renames it over the manifest. If writers A and B overlap and B creates its draft later, B sees A's
draft. Either A renamed it before B read the manifest, or B deleted it, so A's rename fails and A
retries. A killed writer leaves only a draft, which blocks nobody.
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
    """Replace the manifest with the text that `revise` returns.

    `revise` must read the current manifest itself, because it is called again on each retry.
    """
    for attempt in range(ATTEMPTS):
        began_s = time.monotonic()
        if _attempt(folder, revise):
            durable.flush(folder)
            return
        # Scripts seed the global generator, which would give two writers the same backoff.
        longest_s = min((time.monotonic() - began_s) * 2 ** (attempt + 1), LONGEST_PAUSE_S)
        time.sleep(random.SystemRandom().uniform(0, longest_s))
    raise LonghaulError(f"{folder} is kept busy by other writers. Try again with fewer at once.")


def delete_drafts(folder: Path, keep: Path | None = None) -> None:
    """Delete the drafts, which forces every commit in progress to retry."""
    for name in os.listdir(folder):
        if name.startswith(".manifest-") and name.endswith(DRAFT_SUFFIX) and folder / name != keep:
            (folder / name).unlink(missing_ok=True)


def _attempt(folder: Path, revise: Callable[[], str]) -> bool:
    draft = folder / f".manifest-{uuid.uuid4().hex}{DRAFT_SUFFIX}"
    draft.touch(exist_ok=False)
    try:
        delete_drafts(folder, keep=draft)
        text = revise()
        try:
            # "r+" does not recreate a draft that another writer has deleted.
            with draft.open("r+", encoding="utf-8") as stream:
                stream.write(text)
            durable.flush(draft)
            draft.replace(folder / MANIFEST_NAME)
        except OSError:
            # On NFS, a file deleted by another node can fail with errors other than ENOENT.
            if draft.name in os.listdir(folder):
                raise
            return False
        return True
    finally:
        draft.unlink(missing_ok=True)
