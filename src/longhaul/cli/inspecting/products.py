"""Summarises another program's reconstruction, with the settings that would use it."""

import numpy as np

from longhaul.cli.inspecting.suggestion import FILE
from longhaul.errors import LonghaulError
from longhaul.formats.members import ArrayRef, Files
from longhaul.formats.products import open_product, product_refs
from longhaul.models.ptychonn.given import object_shape, read_probe
from longhaul.prepare.step import UnfitError, describe

SOURCE = f"{{file: {FILE}}}"


def product_lines(files: Files) -> list[str]:
    """Returns the summary, which is empty unless the source is one reconstruction product."""
    ref = ArrayRef(file=FILE)
    if len(product_refs(ref, files)) != len(files.members[FILE]):
        return []
    try:
        if (product := open_product(ref, files, any_cxi=False)) is None:
            return []
        modes, *sides = read_probe(ref, files).shape
        image = object_shape(ref, files) or ()
    except (LonghaulError, UnfitError) as error:
        return [f"# {error}"]
    uses = {
        f"probe: {SOURCE}": f"in reconstruct: {modes} mode{'s' * (modes > 1)} of {describe(sides)}",
        f"image: {SOURCE}": f"in patches: an object of {describe(image)}",
    }
    if product.positions_m is not None and product.pixel_m:
        rows, columns = np.ptp(product.positions_m, axis=0) / product.pixel_m
        pixel = " × ".join(dict.fromkeys(f"{side:.6g}" for side in product.pixel_m))
        uses[f"positions: {SOURCE}"] = (
            f"in fields: {len(product.positions_m):,}, over {rows:.1f} rows and {columns:.1f} "
            f"columns of {pixel} m"
        )
    width = max(map(len, uses))
    return [
        f"# A product of {product.program}. As the file `{FILE}` of a dataset, it gives:",
        *(f"#   {setting:{width}}  {summary}" for setting, summary in uses.items()),
    ]
