"""Writes a volume on a non-orthogonal grid as a VTK structured grid (.vts), for ParaView."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
from numpy.typing import NDArray


def write_structured_grid(
    path: Path,
    points: NDArray[Any],
    scalars: Mapping[str, NDArray[Any]],
    vectors: Mapping[str, NDArray[Any]],
) -> None:
    """`points` is (a, b, c, 3), and each of `scalars` is (a, b, c). `vectors` are global values."""
    # VTK's first index runs fastest. Its cells must be right-handed, or their volume is negative.
    edges = points[(0, 0, 1), (0, 1, 0), (1, 0, 0)] - points[0, 0, 0]
    if np.linalg.det(edges) < 0:
        points, scalars = points[::-1], {name: values[::-1] for name, values in scalars.items()}
    extent = " ".join(f"0 {side - 1}" for side in points.shape[2::-1])
    root = Element(
        "VTKFile",
        type="StructuredGrid",
        version="1.0",
        byte_order="LittleEndian",
        header_type="UInt64",
    )
    grid = SubElement(root, "StructuredGrid", WholeExtent=extent)
    field_data = SubElement(grid, "FieldData")
    for name, vector in vectors.items():
        _add_array(field_data, name, vector, 3)
    piece = SubElement(grid, "Piece", Extent=extent)
    point_data = SubElement(piece, "PointData", Scalars=next(iter(scalars)))
    for name, values in scalars.items():
        _add_array(point_data, name, values, 1)
    _add_array(SubElement(piece, "Points"), "Points", points, 3)
    ElementTree(root).write(path, "utf-8", xml_declaration=True)


def _add_array(parent: Element, name: str, values: NDArray[Any], components: int) -> None:
    content = np.asarray(values, "<f4").tobytes()
    counts = {"NumberOfComponents": components, "NumberOfTuples": values.size // components}
    attributes = {key: str(count) for key, count in counts.items()}
    array = SubElement(parent, "DataArray", attributes, type="Float32", Name=name, format="binary")
    array.text = base64.b64encode(len(content).to_bytes(8, "little") + content).decode()
