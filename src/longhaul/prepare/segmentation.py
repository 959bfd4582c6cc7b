"""Image datasets with one file per image, with or without segmentation masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import MAX_CHANNELS_LAST
from longhaul.formats.members import ArrayRef, Files, Member
from longhaul.formats.run_lengths import Runs, decode_mask, read_run_lengths
from longhaul.formats.signatures import PICTURES, format_of
from longhaul.prepare.members import MemberSamples, Row
from longhaul.prepare.pairing import keyed, masks_of, stem
from longhaul.prepare.rocking_curves import RockingCurves, are_rocking_curves
from longhaul.prepare.samples import (
    IDENTITY,
    IMAGE,
    LABEL,
    MEMBER,
    Batch,
    FieldSource,
    MembersField,
    RunLengthField,
)
from longhaul.prepare.stacks import images_among
from longhaul.prepare.step import describe
from longhaul.schema import checksum

if TYPE_CHECKING:
    from longhaul.formats.pictures import Picture

NAME_BYTES = 256
# The weights of red, green and blue in grey, from ITU-R BT.601.
LUMA = (0.299, 0.587, 0.114)


def member_samples(fields: Mapping[str, FieldSource], files: Files) -> MemberSamples:
    if are_rocking_curves(fields, files):
        return RockingCurves(fields, files)
    image = fields.get(IMAGE)
    are_whole_images = isinstance(image, MembersField) and not image.crops
    return (ImageSamples if are_whole_images else MemberSamples)(fields, files)


def member_names(batch: Batch) -> list[str]:
    return [bytes(name).rstrip(b"\0").decode(errors="replace") for name in batch[MEMBER]]


@dataclass(frozen=True, slots=True)
class _EncodedMask(Member):
    """A run-length mask.

    Its sha256 covers only its runs, so other CSV rows do not affect its key.
    """

    runs: tuple[Runs, ...] = ()


class ImageSamples(MemberSamples):
    """Reads each image as (channels, H, W), and its mask as uint8 (H, W)."""

    hint = (
        f"In the field {IMAGE}, `ragged: true` allows any size, and `channels` mixes grey with "
        "colour. Save all images with the same bit depth."
    )

    def __init__(self, fields: Mapping[str, FieldSource], files: Files) -> None:
        image, self._label = fields[IMAGE], fields.get(LABEL)
        assert isinstance(image, MembersField)
        self._files, self._image, self._fields = files, image, {IMAGE: image}
        self._where = f"datasets.{files.dataset}.fields.{LABEL}"
        self.ragged = (IMAGE, LABEL) if image.ragged else ()
        images, masks = images_among(files, image), []
        if isinstance(self._label, MembersField):
            found = images_among(files, self._label)
            if image.file == self._label.file:
                images = self._without_masks(images, found)
            patterns = (image.members, self._label.members)
            paired = masks_of(list(images), list(found), patterns, self._where)
            masks = [(name, found[name]) for name in paired]
            self.unused = sorted(found.keys() - set(paired))
        elif isinstance(self._label, RunLengthField):
            masks = self._encoded(list(images), self._label)
        columns = [list(images.items()), *([masks] if masks else [])]
        self.rows = [
            Row(tuple(name for name, _ in row), tuple(member for _, member in row))
            for row in zip(*columns, strict=True)
        ]

    def read(self, row: Row) -> Batch:
        image = self._read_image(row)
        # Keep the end of a long name, which is its most distinctive part.
        name = row.names[0].encode(errors="replace")[-NAME_BYTES:].ljust(NAME_BYTES, b"\0")
        sample = {IMAGE: image, MEMBER: np.frombuffer(name, np.uint8)}
        if self._label:
            sample[LABEL] = self._read_mask(row, image.shape[1:])
        sample[IDENTITY] = np.array(row.identity, np.uint64)
        return {field: np.ascontiguousarray(values[None]) for field, values in sample.items()}

    def _shapes(self, row: Row) -> dict[str, tuple[int, ...]]:
        return {f: each.shape[1:] for f, each in self.read(row).items() if f in (IMAGE, LABEL)}

    def _without_masks(
        self, images: dict[str, Member], masks: dict[str, Member]
    ) -> dict[str, Member]:
        """Removes masks from the images, since the pattern *.png also matches 7_mask.png."""
        if not (rest := {name: each for name, each in images.items() if name not in masks}):
            raise LonghaulError(f"{self._where} takes the images too. Narrow its `members`.")
        return rest

    def _encoded(self, images: Sequence[str], field: RunLengthField) -> list[tuple[str, Member]]:
        ref = ArrayRef(file=field.file, member=field.member)
        table, where = self._files.find(ref), self._files.describe(ref)
        with table.span(where).open() as stream:
            listed = read_run_lengths(stream.read(), where)
        runs: dict[str, list[Runs]] = {key: [] for key in keyed(images, _image_id, self._where)}
        for name, rows in listed.items():
            runs.get(_image_id(name), []).extend(rows)
        self.unused = [name for name in listed if _image_id(name) not in runs]
        if len(self.unused) == len(listed):
            example = f"It has {self.unused[0]}, and they" if listed else "They"
            raise LonghaulError(
                f"{where} names none of the images. {example} are like {images[0]}. Check both."
            )
        present = sorted({row.class_id for rows in listed.values() for row in rows})
        if not present:
            raise LonghaulError(f"{where} has no EncodedPixels in any row. Check the file.")
        wanted = present if field.run_lengths == "all" else field.run_lengths
        if absent := set(wanted) - set(present):
            raise LonghaulError(
                f"{where} has no ClassId {min(absent)}, only {', '.join(map(str, present))}. "
                "Correct run_lengths."
            )
        numbers = {n: n if field.run_lengths == "all" else wanted.index(n) + 1 for n in wanted}
        masks: list[tuple[str, Member]] = []
        for rows in runs.values():
            kept = [replace(r, class_id=numbers[r.class_id]) for r in rows if r.class_id in numbers]
            kept.sort(key=lambda row: (row.class_id, row.text))
            digest = checksum([(row.class_id, row.text) for row in kept])
            masks.append((field.member or "", _EncodedMask(table.path, digest, runs=tuple(kept))))
        return masks

    def _read_image(self, row: Row) -> NDArray[Any]:
        where, wanted = self.describe(row), self._image.channels
        colours = self._picture(row.members[0], self._image, where).colours
        if wanted is None or wanted == len(colours):
            return colours
        if len(colours) == 1:
            return colours.repeat(wanted, 0)
        if len(colours) != len(LUMA):
            raise LonghaulError(f"{where} has {len(colours)} channels. Leave `channels` out.")
        grey = np.stack([weight * each for weight, each in zip(LUMA, colours, strict=True)]).sum(0)
        return np.asarray(grey if colours.dtype.kind == "f" else grey.round(), colours.dtype)[None]

    def _read_mask(self, row: Row, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        from longhaul.formats.pictures import as_mask

        assert isinstance(self._label, MembersField | RunLengthField)
        member, where = row.members[1], self._files.where(self._label.file, row.names[1])
        if isinstance(member, _EncodedMask):
            return decode_mask(member.runs, shape, where)
        assert isinstance(self._label, MembersField)
        mask = as_mask(self._picture(member, self._label, where), where)
        if mask.shape != shape:
            raise LonghaulError(
                f"{where} has {describe(mask.shape)} pixels, and its image {row.names[0]} has "
                f"{describe(shape)}. Save the mask at the image's size."
            )
        return mask

    def _picture(self, member: Member, field: MembersField, where: str) -> "Picture":
        from longhaul.formats.pictures import Picture, read_picture  # here, to keep plans quick

        if format_of(span := member.span(where)) in PICTURES:
            picture = read_picture(span, where)
        else:
            values = member.open(field.array, where, planning=self._files.planning).read_all()
            if values.ndim not in (2, 3) or values.dtype.kind == "c" or not values.size:
                raise LonghaulError(
                    f"{where} is {describe(values.shape)} {values.dtype}. Save one real image."
                )
            if values.ndim == 3 and values.shape[-1] <= MAX_CHANNELS_LAST:
                values = np.moveaxis(values, -1, 0)
            picture = Picture(values.reshape(-1, *values.shape[-2:]))
        if picture.colours.dtype.kind == "f" and not np.isfinite(picture.colours).all():
            raise LonghaulError(f"{where} holds NaN or infinity. Replace those values.")
        return picture


def _image_id(name: str) -> str:
    return stem(name.replace("\\", "/").rpartition("/")[2]).casefold()
