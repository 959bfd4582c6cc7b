"""Pairs each image with its mask by file name."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from longhaul.errors import LonghaulError, format_problems

EXTENSION = re.compile(
    r"\.(png|jpe?g|tiff?|gif|bmp|webp|p[bgpn]m|mat|np[yz]|h5|hdf5|\*)$", re.IGNORECASE
)
WILDCARD = re.compile(r"[*?]|\[.+?\]")


def stem(name: str) -> str:
    """Drops the extension, and normalises Unicode, which differs between operating systems."""
    return EXTENSION.sub("", unicodedata.normalize("NFC", name))


def masks_of(
    images: Sequence[str], masks: Sequence[str], patterns: tuple[str, str], where: str
) -> list[str]:
    """Returns each image's mask.

    `patterns` are the globs that selected the images and the masks.
    """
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
            + format_problems(lacking)
        )
    return [by_key[key] for key in keyed(images, of_image, where)]


def keyed(names: Iterable[str], key: Callable[[str], str], where: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if (first := found.setdefault(key(name), name)) != name:
            raise LonghaulError(
                f"{where}: {first} and {name} have the same base name, so images and masks cannot "
                "be paired. Remove one, or narrow `members`."
            )
    return found


def _below_folder(pattern: str) -> Callable[[str], str]:
    """Returns a key function: image/7.png gives 7 under the patterns image/* and image/7*."""
    folder = WILDCARD.split(stem(pattern.removeprefix("./")))[0].rpartition("/")[0]
    return lambda name: stem(name).removeprefix(f"{folder}/")


def _without_affixes(pattern: str) -> Callable[[str], str]:
    """Returns a key function for what the wildcards match: masks/m*_gt.png maps m7_gt.png to 7."""
    texts = WILDCARD.split(stem(pattern.removeprefix("./")))
    fits = re.compile("(.*)".join(map(re.escape, texts)), re.DOTALL).fullmatch
    return lambda name: "".join(found.groups()) if (found := fits(stem(name))) else name
