"""Watches one scan from its first frame to its results."""

import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import tifffile
import torch

from longhaul import __version__, durable
from longhaul.errors import LonghaulError
from longhaul.models.live import LiveImage, LiveRequest, Preview
from longhaul.models.request import REJECTED
from longhaul.models.resumable_batches import ResumableBatches
from longhaul.preemption import Preemption
from longhaul.prepare.masks import combined_mask
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import FRAMES, POSITIONS, Batch, validity_fields
from longhaul.schema import checksum
from longhaul.trained import TrainedModel
from longhaul.watch.files import ScanChanged
from longhaul.watch.loop import PREVIEW_PX, follow
from longhaul.watch.output import Output, claimed
from longhaul.watch.page import serving
from longhaul.watch.scan import GrowingScan
from longhaul.watch.settings import ScanSettings
from longhaul.watch.status import Status

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Watch:
    model: TrainedModel
    model_digest: str
    settings: ScanSettings
    count: int | None
    timeout_s: float
    device: torch.device
    threads: int

    def run(self, folder: Path, port: int | None) -> None:
        path = self.settings.paths[FRAMES]
        request = self.model.live_request(self.settings.infer, self.device)
        key = checksum([self.model_digest, self.settings.key, __version__])
        with claimed(folder, path, key) as output:
            if output.is_finished and output.holds_result(self._scan().identity_now()):
                log.info("%s has the results, and the scan has not changed since.", folder)
                return
            with serving(port) as page:
                status = Status(page, str(path))
                print(f"Watching {path} at {page.url}", flush=True)
                try:
                    self._watch(request, output, status)
                except LonghaulError as error:
                    status.say("failed", message := without_config_keys(str(error)))
                    raise LonghaulError(message) from None

    def _scan(self) -> GrowingScan:
        return GrowingScan(self.settings, self.count, self.timeout_s)

    def _watch(self, request: LiveRequest[Any], output: Output, status: Status) -> None:
        while True:
            scan = self._scan()
            try:
                # Reading, stitching, the fit and the page take a core between them.
                torch.set_num_threads(max(self.threads - 1, 1))
                done = follow(scan, partial(self._new_image, request, scan), output, status)
                count = scan.finish(done)
                break
            except ScanChanged:
                log.warning("Files that were read have changed, so the image starts again.")
                output.forget_checkpoint()
        if scan.frames.count > count:
            log.warning(
                "Only the first %s of %s frames are used.", f"{count:,}", f"{scan.frames.count:,}"
            )
        cause = "" if scan.total or scan.frames.has_ended else ", since nothing more has come"
        message = f"The scan has ended at {count:,} frames{cause}. Checking the whole image."
        status.say("finishing", message)
        torch.set_num_threads(self.threads)
        with scan.unchanged(count) as identity:
            paths = self._finish(request, scan, count, output, identity)
        paths = output.publish(paths, identity)
        status.preview(_preview_of(paths))
        status.say("finished", f"Finished. The results are in {output.path}.", frames=count)

    def _new_image(self, request: LiveRequest[Any], scan: GrowingScan) -> LiveImage:
        return self.model.live(_for_scan(request, scan, self.settings))

    def _finish(
        self,
        request: LiveRequest[Any],
        scan: GrowingScan,
        count: int,
        output: Output,
        identity: str,
    ) -> list[Path]:
        """Infers on the finished scan, since the detector's defects and the flux are estimated
        from all of it."""
        request, screened = _for_scan(request, scan, self.settings), scan.screened(count)
        origin = request.origin.model_copy(update={"detector": screened.detector})
        request = replace(request, origin=origin)

        def read(steps: int | None, start: int, stop: int) -> Batch:
            frames, valid = screened.frames(start, stop)
            raw = {FRAMES: frames, POSITIONS: screened.positions[start:stop]}
            return request.transformed(raw | validity_fields(valid), 0, steps)

        samples, measured = (
            request.dataset(partial(read, steps), count, steps)
            for steps in (None, request.measured)
        )
        name, folder = self.settings.paths[FRAMES].name, output.inference_folder(identity)
        batches = ResumableBatches(folder / "batches", name, Preemption(), output.guard)
        try:
            return self.model.live.finish(
                request.inference(name, samples, measured, folder, batches, output.guard)
            )
        except LonghaulError as error:
            with suppress(FileNotFoundError):
                durable.rename(folder / REJECTED, output.path / REJECTED)
            raise LonghaulError(str(error).replace(str(folder), str(output.path))) from None


def _for_scan(
    request: LiveRequest[Any], scan: GrowingScan, settings: ScanSettings
) -> LiveRequest[Any]:
    origin = Origin(
        grid=(),
        raw_frame_shape=scan.first.array.shape[-2:],
        geometry=settings.geometry,
        measured_geometry=scan.positions.geometry,
        axes=settings.positions.axes,
    )
    masked = combined_mask(scan.masks, 0, 1)
    masked = None if masked is None else masked[0]
    return replace(request, origin=origin, masked=masked, saturation=scan.saturation)


def _preview_of(paths: list[Path]) -> Preview | None:
    images = {path.stem: tifffile.imread(path) for path in paths if path.suffix == ".tif"}
    if not images:
        return None
    rows, columns = next(iter(images.values())).shape
    step = math.ceil(max(rows, columns) / PREVIEW_PX)
    return Preview({name: each[::step, ::step] for name, each in images.items()}, (rows, columns))


def without_config_keys(message: str) -> str:
    """Inference names a scan by its key in a config, and here there is none."""
    return re.sub(r"^(experiments\..*?, on )?datasets\.", "", message)
