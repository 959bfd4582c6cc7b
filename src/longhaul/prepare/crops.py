"""Samples that are cropped from a dataset's images according to a CSV index."""

import re
from collections.abc import Sequence

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.crops import EXTENSIONS, Crop, Cropper, read_crops
from longhaul.formats.members import Files, Member, member_name
from longhaul.formats.npy import LoadedArray

Named = tuple[str, Member]


class CropIndex:
    """A parsed crop index. `crops` is grouped by image, so that each image is opened once."""

    def __init__(self, files: Files, file: str) -> None:
        self._dataset, self._where = files.dataset, files.where(file)
        if len(files.members[file]) != 1:
            raise LonghaulError(f"{self._where} is not one CSV file. Give the index by itself.")
        (member,) = files.members[file].values()
        by_image: dict[str, list[Crop]] = {}
        for crop in read_crops(member.span(self._where), self._where):
            by_image.setdefault(crop.image, []).append(crop)
        self.crops = [crop for crops in by_image.values() for crop in crops]
        self._cropper = Cropper(self._where)

    def images_among(self, members: Sequence[Named], field: str) -> list[Named]:
        """Returns, for each crop, the one member whose path ends in its image's name."""
        by_suffix: dict[str, list[Named]] = {}
        for named in members:
            # An archive's .npz files have been unpacked into their arrays.
            pieces = re.sub(r"(?<=\.npz)/[^/]+$", "", named[0]).split("/")
            for start in range(len(pieces)):
                by_suffix.setdefault("/".join(pieces[start:]), []).append(named)
        found: dict[str, Named] = {}
        for crop in (crop for crop in self.crops if crop.image not in found):
            suffixes = (member_name(crop.image + ending) for ending in EXTENSIONS)
            matches = next(filter(None, map(by_suffix.get, suffixes)), [])
            if len(matches) != 1:
                hits = " and ".join(name for name, _ in matches[:2]) or "none of the members"
                raise LonghaulError(
                    f"{self._where}, line {crop.line}, names {crop.image}, which fits {hits}. "
                    f"Correct the line, or datasets.{self._dataset}.fields.{field}.members."
                )
            found[crop.image] = matches[0]
        return [found[crop.image] for crop in self.crops]

    def cut(self, field: str, crop: Crop, member: Member, where: str, array: str | None) -> Array:
        values = self._cropper.cut(field, crop, member.span(where), where, array)
        return LoadedArray(values.shape, values.dtype, values)
