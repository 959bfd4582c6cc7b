"""Downloads the files in a list of URLs. It is a single job, so it can limit its connections."""

import logging
import zlib
from contextlib import ExitStack

from longhaul.errors import LonghaulError
from longhaul.fetch.lists.download import ConnectionOptions, ListDownload
from longhaul.fetch.lists.packs import Pack
from longhaul.fetch.lists.reading import expand_range, read_list
from longhaul.fetch.settings import SINGLE_MEMBER, Source
from longhaul.fetch.tokens import read_token
from longhaul.job import Job, Outcome
from longhaul.stages.first_download import FirstDownload
from longhaul.store.folders import Store
from longhaul.store.lease import leased

log = logging.getLogger(__name__)

# Hosts are hashed onto this many leases, so that a list of 1,000 hosts does not need 1,000.
HOST_LEASES = 64
HOST_LEASE_OWNER = "fetching another list: lists take turns at a host"


def run(job: Job) -> Outcome:
    source, label = Source.model_validate(job.options["source"]), job.options["label"]
    if "list" in job.inputs:
        path = job.inputs["list"].members()[SINGLE_MEMBER].path
        files, repeats = read_list(path, job.settings.get("limit"), f"{label}: {path}")
    else:
        files, repeats = expand_range((source.url or ())[0], f"{label}.url"), 0
    if repeats:
        log.warning("%s: %d lines repeat an earlier address, and are left out.", label, repeats)
    first_url = source.url[0] if source.url else files[0].url
    token = read_token(source.token_env, first_url, label) if source.token_env else None
    options = ConnectionOptions(job.options["connections"], source.retries, source.timeout_s, token)

    with ExitStack() as leases:
        # Only one list downloads from a host at a time. That also keeps another list's files from
        # changing while this one reuses them.
        hosts = {entry.host for entry in files}
        for number in sorted({zlib.crc32(host.encode()) % HOST_LEASES for host in hosts}):
            lock = job.store.lock(f"hosts-{number}")
            leases.enter_context(
                leased(lock, should_stop=job.preemption.should_stop, owner_is=HOST_LEASE_OWNER)
            )
        download = ListDownload(
            files,
            job.folder.path,
            job.folder.work,
            label=label,
            guard=job.guard,
            preemption=job.preemption,
        )
        # List the store again, since another download may have started while this job waited.
        others = [
            folder for folder in Store(job.cache.root).folders("download") if folder != job.folder
        ]
        for folder in (job.folder, *others):
            download.adopt(folder.path, folder.work)
        packs = download.run(options, job.settings.get("allow_missing", 0))

    _check_against_first_download(job, packs)
    for name, cause in download.failures.items():
        log.warning("%s: %s is missing: %s", label, name, cause)
    held = len(files) - len(download.failures)
    log.info("%s files, of which %s were fetched now.", f"{held:,}", f"{download.fetched:,}")
    outputs = {pack.path: pack.sha256 for pack in packs} | {pack.index: None for pack in packs}
    return Outcome(
        outputs, {"files": held, "fetched": download.fetched, "missing": download.failures}
    )


def _check_against_first_download(job: Job, packs: list[Pack]) -> None:
    record = FirstDownload(job, "first-packs", "packs")
    first = record.read() or {}
    now = {pack.path.name: pack.sha256 for pack in packs if pack.is_complete}
    if changed := [name for name in now if first.get(name, now[name]) != now[name]]:
        raise LonghaulError(
            f"{job.options['label']}: files in {job.folder.path / changed[0]} have changed since "
            f"they were first downloaded. To accept that, delete {record.path} and the tasks that "
            "were made from them."
        )
    record.write(first | now)
