"""Finding each image's mask by its name."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from longhaul.errors import LonghaulError, listed_faults

ENDING = re.compile(
    r"\.(png|jpe?g|tiff?|gif|bmp|webp|p[bgpn]m|mat|np[yz]|h5|hdf5|\*)$", re.IGNORECASE
)
WILDCARD = re.compile(r"[*?]|\[.+?\]")


def stem(name: str) -> str:
    """Without its ending, and with accents spelled in one way, whichever system saved it."""
    return ENDING.sub("", unicodedata.normalize("NFC", name))


def masks_of(
    images: Sequence[str], masks: Sequence[str], patterns: tuple[str, str], where: str
) -> list[str]:
    """The mask of each image. `patterns` are those that chose the images and the masks."""
    whole, bare = _below_folder, _without_affixes
    for for_images, for_masks in ((whole, whole), (whole, bare), (bare, bare)):
        of_image, by_key = for_images(patterns[0]), keyed(masks, for_masks(patterns[1]), where)
        if any(of_image(image) in by_key for image in images):
            break
    if lacking := [image for image in images if of_image(image) not in by_key]:
        raise LonghaulError(
            f"{where}: {len(lacking):,} of {len(images):,} images, such as {lacking[0]}, have no "
            f"mask of the same name in {patterns[1]}. Add those masks, or move the images away. "
            'If all masks\' names end alike, say so in `members`, as in "*_mask.png".'
            + listed_faults(lacking)
        )
    return [by_key[key] for key in keyed(images, of_image, where)]


def keyed(names: Iterable[str], key: Callable[[str], str], where: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if (first := found.setdefault(key(name), name)) != name:
            raise LonghaulError(
                f"{where}: {first} and {name} go by the same name, so images and masks cannot "
                "be paired. Remove one, or narrow `members`."
            )
    return found


def _below_folder(pattern: str) -> Callable[[str], str]:
    """image/7.png is 7 under the patterns image/* and image/7*."""
    folder = WILDCARD.split(stem(pattern.removeprefix("./")))[0].rpartition("/")[0]
    return lambda name: stem(name).removeprefix(f"{folder}/")


def _without_affixes(pattern: str) -> Callable[[str], str]:
    """masks/m7_gt.png is 7 under the pattern masks/m*_gt.png: what the wildcards stand for."""
    texts = WILDCARD.split(stem(pattern.removeprefix("./")))
    fits = re.compile("(.*)".join(map(re.escape, texts)), re.DOTALL).fullmatch
    return lambda name: "".join(found.groups()) if (found := fits(stem(name))) else name
