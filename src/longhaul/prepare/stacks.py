"""Opens a field as one array, with its samples on the leading axes."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, joined
from longhaul.formats.members import Files, Member
from longhaul.formats.opening import DeferredToJob, format_of
from longhaul.prepare.fields import ArrayField, MembersField

if TYPE_CHECKING:
    from longhaul.formats.scans import Scan

# The extensions of text files that are often stored among images, and are skipped.
NON_IMAGE_SUFFIXES = (
    ".txt",
    ".md",
    ".csv",
    ".json",
    ".xml",
    ".yaml",
    ".yml",
    ".log",
    ".pdf",
    ".html",
)


@dataclass(frozen=True)
class Stack:
    array: Array
    sample_axes: int | None  # None to infer it from the field's name
    scan: "Scan | None" = None  # the metadata of a CXI or NeXus file
    member: Member | None = None  # that file


@dataclass(frozen=True)
class _LazyImage(Array):
    """One image of a stack, opened lazily. It is assumed to match the first until it is read."""

    member: Member
    name: str | None
    where: str

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        array = self.member.open(self.name, self.where)
        if (array.shape, array.dtype.newbyteorder("=")) != (self.shape, self.dtype):
            raise LonghaulError(
                f"{self.where} holds {array.dtype} of shape {array.shape}, but the first of the "
                f"stack has {self.dtype} of shape {self.shape}. Save all alike, or leave it out."
            )
        return array.read(sample_axes, start, stop)


def scan_in(member: Member, array: str | None, where: str, files: Files) -> "Scan | None":
    if format_of(span := member.span(where)) != "HDF5":
        return None
    if files.planning:
        raise DeferredToJob
    from longhaul.formats.scans import read_scan

    return read_scan(span, array, where)


def images_among(files: Files, field: MembersField) -> dict[str, Member]:
    found = files.matching(field.file, field.members)
    return {n: member for n, member in found if not n.lower().endswith(NON_IMAGE_SUFFIXES)} or dict(
        found
    )


def open_stack(
    field: ArrayField | MembersField,
    files: Files,
    rank: int,
    where: str,
    *,
    may_have_channels: bool = False,
) -> Stack:
    """Opens a field whose samples have `rank` axes by default. `where` names it in errors."""
    if isinstance(field, ArrayField):
        stack = _opened(files.find(field), field.array, files.describe(field), files)
        array, axes = stack.array, field.sample_axes
        if axes is None and array.channel_axes:
            return _with_channels(array, where, is_allowed=may_have_channels)
        if axes is None:
            array = _samples_first(array, rank, where)
        elif 0 < -axes <= len(array.shape):
            array = array.with_last_axes_first(-axes)
        return Stack(array, axes and abs(axes), stack.scan, stack.member)
    members = {files.where(field.file, n): each for n, each in images_among(files, field).items()}
    name, member = next(iter(members.items()))
    first = _opened(member, field.array, name, files)
    shape, dtype = first.array.shape, first.array.dtype.newbyteorder("=")
    pieces: list[Array]
    if len(shape) <= 2:
        pieces = [_LazyImage(shape, dtype, each, field.array, n) for n, each in members.items()]
    else:
        opened = (_opened(each, field.array, n, files).array for n, each in members.items())
        pieces = [_samples_first(array.without_channels(), rank, where) for array in opened]
    axes = 1 if len(shape) <= rank else None
    return Stack(joined(pieces, list(members)), axes, first.scan, member)


def _with_channels(array: Array, where: str, *, is_allowed: bool) -> Stack:
    """Transposes each sample to (channels, H, W), wherever the file stores its channels."""
    *leading, rows, columns = range(len(array.shape))
    sample_axes = [axis for axis in leading if axis not in array.channel_axes]
    if not is_allowed:
        raise LonghaulError(
            f"{where} takes one number for each pixel, but {array.label} of shape {array.shape} "
            "declares channels or colours. Save one channel; or, if they are not channels, say "
            "how many axes count samples, with `sample_axes`."
        )
    return Stack(
        array.transposed((*sample_axes, *array.channel_axes, rows, columns)), len(sample_axes)
    )


def _opened(member: Member, name: str | None, where: str, files: Files) -> Stack:
    scan = scan_in(member, name, where, files)
    # An entry's name, or no name, means the frames that the CXI or NeXus standard points to.
    if scan and scan.frames and "/" not in (name or "").strip("/"):
        name = scan.frames
    is_frames = scan and scan.frames == f"/{(name or '').strip('/')}"
    array = member.open(name, where, planning=files.planning)
    array = replace(array, holds_images=True) if is_frames else array
    return Stack(array, None, scan if is_frames else None, member)


def _samples_first(array: Array, rank: int, where: str) -> Array:
    """Moves the sample axes first. MATLAB arrays usually have them last, but not always."""
    shape = array.shape
    if not array.is_matlab or len(shape) <= rank:
        return array
    is_last, is_first = len(set(shape[:rank])) == 1, len(set(shape[-rank:])) == 1
    if is_last == is_first:
        count = len(shape) - rank
        raise LonghaulError(
            f"{where} is a MATLAB array of size {shape}, whose sample axes could be at either "
            f"end. Set `sample_axes` to -{count} for the last, or to {count} for the first."
        )
    return array if is_first else array.with_last_axes_first(len(shape) - rank)
