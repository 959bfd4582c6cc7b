"""Writing parts as shards in parallel, and their manifest, for the prepare and shard stages."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from longhaul.prepare.parts import Part
from longhaul.progress import Progress
from longhaul.shards import Shard, write_manifest, write_shard
from longhaul.stages.job import Job
from longhaul.store.parts import PartPool

log = logging.getLogger(__name__)


def write_parts(
    job: Job, parts: Sequence[Part], compression: str | None = None, level: int | None = None
) -> tuple[list[Shard], int]:
    """Put each part in the job's folder. Returns the shards, and how many had to be made."""
    pool, made = PartPool(job.store.parts), []

    def obtain(number: int, part: Part) -> Shard:
        path, count = job.folder.path / f"shard-{number:05d}.h5", part.stop - part.start

        def make() -> dict[str, object]:
            made.append(number)
            return asdict(
                write_shard(
                    path,
                    part.batches(),
                    count,
                    compression=compression,
                    level=level,
                    guard=job.guard,
                )
            )

        shard = replace(Shard(**pool.obtain(part.key, path, make)), file=path.name)
        bar.advance(count)
        return shard

    label = f"{job.description.stage} {job.description.name}"
    # Threads, since NumPy lets go of the interpreter and a kill then leaves no orphans. BLAS gets
    # one each, so that the number of workers changes no bit.
    with (
        Progress(label, sum(part.stop - part.start for part in parts), "samples") as bar,
        threadpool_limits(1),
        ThreadPoolExecutor(job.threads) as workers,
    ):
        shards = list(workers.map(obtain, range(len(parts)), parts))
    log.info("%d parts made, %d reused.", len(made), len(parts) - len(made))
    return shards, len(made)


def index_shards(
    job: Job,
    shards: Sequence[Shard],
    attributes: Mapping[str, Any],
    splits: Mapping[str, NDArray[Any]] | None = None,
) -> dict[Path, str | None]:
    """Make a dataset of the shards in the job's folder. Returns all its files, as outputs."""
    folder = job.folder.path
    index = write_manifest(folder, shards, splits=splits, attributes=attributes, guard=job.guard)
    return {folder / shard.file: shard.sha256 for shard in shards} | dict.fromkeys(index)
