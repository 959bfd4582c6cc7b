"""Fetch the files that a list names. It is one job, so that one place counts its connections."""

import logging
import zlib
from contextlib import ExitStack

from longhaul.errors import LonghaulError
from longhaul.fetch.lists.download import Asking, ListDownload
from longhaul.fetch.lists.packs import Pack
from longhaul.fetch.lists.reading import numbered, read_list
from longhaul.fetch.settings import SINGLE_MEMBER, Source
from longhaul.fetch.tokens import read_token
from longhaul.stages.first_download import FirstDownload
from longhaul.stages.job import Job, Outcome
from longhaul.store.folders import Store
from longhaul.store.lease import leased

log = logging.getLogger(__name__)

# Hosts share this many leases, so that a list of a thousand hosts does not take a thousand.
HOST_LEASES = 64
AT_THE_HOST = "fetching another list: lists take turns at a host"


def run(job: Job) -> Outcome:
    source, label = Source.model_validate(job.options["source"]), job.options["label"]
    if "list" in job.inputs:
        path = job.inputs["list"].members()[SINGLE_MEMBER].path
        files, repeats = read_list(path, job.settings.get("limit"), f"{label}: {path}")
    else:
        files, repeats = numbered((source.url or ())[0], f"{label}.url"), 0
    if repeats:
        log.warning("%s: %d lines repeat an earlier address, and are left out.", label, repeats)
    first_url = source.url[0] if source.url else files[0].url
    token = read_token(source.token_env, first_url, label) if source.token_env else None
    asking = Asking(job.options["connections"], source.retries, source.timeout_s, token)

    with ExitStack() as leases:
        # Lists take turns at a host, which also keeps still what they take from each other.
        hosts = {listed.host for listed in files}
        for number in sorted({zlib.crc32(host.encode()) % HOST_LEASES for host in hosts}):
            lock = job.store.lock(f"hosts-{number}")
            leases.enter_context(leased(lock, must_stop=job.pace.must_stop, owner_is=AT_THE_HOST))
        download = ListDownload(
            files, job.folder.path, job.folder.work, label=label, guard=job.guard, pace=job.pace
        )
        # Listed anew, since one may have begun while this job waited.
        others = [
            folder for folder in Store(job.store.root).folders("download") if folder != job.folder
        ]
        for folder in (job.folder, *others):
            download.adopt(folder.path, folder.work)
        packs = download.run(asking, job.settings.get("allow_missing", 0))

    _hold_to_the_first(job, packs)
    for name, cause in download.faults.items():
        log.warning("%s: %s is missing: %s", label, name, cause)
    held = len(files) - len(download.faults)
    log.info("%s files, of which %s were fetched now.", f"{held:,}", f"{download.fetched:,}")
    outputs = {pack.path: pack.sha256 for pack in packs} | {pack.index: None for pack in packs}
    return Outcome(
        outputs, {"files": held, "fetched": download.fetched, "missing": download.faults}
    )


def _hold_to_the_first(job: Job, packs: list[Pack]) -> None:
    note = FirstDownload(job, "first-packs", "packs")
    first = note.read() or {}
    now = {pack.path.name: pack.sha256 for pack in packs if pack.is_complete}
    if changed := [name for name in now if first.get(name, now[name]) != now[name]]:
        raise LonghaulError(
            f"{job.options['label']}: files in {job.folder.path / changed[0]} have changed since "
            f"they were first downloaded. To accept that, delete {note.path} and the tasks that "
            "were made from them."
        )
    note.write(first | now)
