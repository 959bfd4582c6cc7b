"""For tests.fuzzing. A target fills a folder, and returns what damages a file and reads it."""

import gzip
import io
import lzma
import math
import os
import shutil
import struct
import zlib
from argparse import Namespace
from contextlib import redirect_stdout, suppress
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import scipy.io
import tifffile
from PIL import Image

from longhaul.cli import inspect
from longhaul.cli.inspecting import sources
from longhaul.errors import LonghaulError
from longhaul.formats import matlab
from longhaul.formats.columns import read_columns
from longhaul.formats.contents import contents_of
from longhaul.formats.crops import read_crops
from longhaul.formats.members import Member, members_of
from longhaul.formats.pictures import as_mask, read_picture
from longhaul.formats.run_lengths import decode_mask, read_run_lengths
from longhaul.formats.scans import read_scan
from longhaul.formats.spans import Span
from longhaul.store.listings import Listing
from tests.beamline import FRAMES, POSITIONS, cxi, nexus, write_hdf5, write_matlab_73
from tests.fuzzing import damaged, garbled

STACK = FRAMES[:3]
GREY = (FRAMES[0] % 3).astype(np.uint8)
VARIABLES = {"p": {"dp": STACK, "q": {"z": STACK[0] * 1j, "bad": GREY > 0}}, "s": "a", "e": []}
TABLES = [
    "# scan 7\nframe;x (µm);y (µm)\n1;1,5;2\n2;3;4,25\n3;5;6\n",
    "y_mm x_mm\n[mm] [mm]\n1.5 2e-3\n-3 4D1\n",
    '1,2\n3,4\n"5",6\n',
]


def saved(save, *values, **options):
    stream = io.BytesIO()
    save(stream, *values, **options)
    return stream.getvalue()


def written(folder, write, *values):
    write(folder / "seed", *values)
    return (folder / "seed").read_bytes()


def member_with(folder, content, rng):
    """In a file of its own, or in a pack."""
    path, is_packed = folder / "it", rng.random() < 0.3
    path.write_bytes(b"x" * 9 + content + b"y" * 9 if is_packed else content)
    return Member(path, "", 9, len(content)) if is_packed else Member(path, "")


def values_of(array):
    """All of them. Of a large array, its first and last image are read, and None is returned."""
    if math.prod(array.shape) <= 2**16:
        values = array.read_all()
        assert (values.shape, values.dtype) == (array.shape, array.dtype.newbyteorder("="))
        return values
    axes = max(len(array.shape) - 2, 0)
    for first in {0, math.prod(array.shape[:axes]) - 1}:
        assert array.read(axes, first, first + 1).shape == (1, *array.shape[axes:])
    return None


def opening(folder, seeds, name=None, expected=None, damage=damaged):
    """`expected` takes the content, and gives the only values that may be read from it."""

    def case(rng):
        content = damage(rng.choice(seeds), rng)
        member = member_with(folder, content, rng)
        matlab._loaded.cache_clear()
        if rng.random() < 0.25:
            contents_of(member, "it")
            return
        values = values_of(member.open(name, "it"))
        if expected and values is not None:
            np.testing.assert_array_equal(values, expected(content))

    return case


def npy(folder):
    def damage(content, rng):
        if rng.random() < 0.5:
            return damaged(content, rng)
        head = garbled(content[10:128].decode().rstrip(), rng).encode() + b"\n"
        return content[:8] + struct.pack("<H", len(head)) + head + content[128:]

    def by_numpy(content):
        return np.load(io.BytesIO(content))

    arrays = (STACK, np.asfortranarray(STACK.astype(">f4")), np.float32(2), STACK[:0])
    return opening(folder, [saved(np.save, each) for each in arrays], None, by_numpy, damage)


def npz(folder):
    seeds = [saved(save, a=STACK, b=GREY) for save in (np.savez, np.savez_compressed)]
    return opening(folder, seeds, "a", lambda _: STACK)


def matlab_5(folder):
    plain = saved(scipy.io.savemat, VARIABLES)
    first = plain[128 : 136 + struct.unpack_from("<I", plain, 132)[0]]

    def damage(content, rng):
        if rng.random() < 0.5:
            return damaged(content, rng)
        packed = zlib.compress(damaged(first, rng))
        return content[:128] + struct.pack("<II", 15, len(packed)) + packed

    # Its first bytes tell the time.
    return opening(folder, [b"MATLAB".ljust(116) + plain[116:]], "p.dp", None, damage)


def matlab_7(folder):
    content = saved(scipy.io.savemat, VARIABLES, do_compression=True)
    return opening(folder, [b"MATLAB".ljust(116) + content[116:]], "p.dp", lambda _: STACK)


def matlab_73(folder):
    return opening(folder, [written(folder, write_matlab_73, {"p": VARIABLES["p"]})], "p.dp")


def picture(values, kind, **options):
    return saved(Image.fromarray(values).save, kind, **options)


def tiff(folder):
    ways = [{}, {"compression": "zlib"}, {"imagej": True}, {"bigtiff": True, "byteorder": ">"}]
    ways += [{"tile": (16, 16)}, {"metadata": None}, {"ome": True, "metadata": {"UUID": "0"}}]
    seeds = [saved(tifffile.imwrite, STACK, photometric="minisblack", **way) for way in ways]
    more = {"save_all": True, "append_images": [Image.fromarray(STACK[1])]}
    return opening(folder, [*seeds, picture(STACK[0], "TIFF", compression="tiff_lzw", **more)])


def png(folder):
    return opening(folder, [picture(STACK[0], "PNG")], None, lambda _: STACK[0])


def pictures(folder):
    colour, exif = np.dstack([GREY] * 3), Image.Exif()
    exif[0x0112] = 6
    seeds = [picture(v, kind) for v in (GREY, GREY > 0, colour) for kind in ("PNG", "TIFF")]
    seeds += [picture(GREY, kind) for kind in ("GIF", "BMP", "PPM", "WEBP")]
    seeds += [picture(colour, "JPEG", exif=exif), picture(GREY, "JPEG", progressive=True)]
    seeds += [saved(Image.fromarray(colour).quantize(3).save, kind) for kind in ("PNG", "TIFF")]
    seeds += [saved(tifffile.imwrite, colour.astype(np.uint16), photometric="rgb")]

    def case(rng):
        content = damaged(rng.choice(seeds), rng)
        if content.startswith(b"\x89PNG") and len(content) > 33:
            # Or the checksum of its sizes would stop all that is behind it.
            content = content[:29] + zlib.crc32(content[12:29]).to_bytes(4) + content[33:]
        found = read_picture(member_with(folder, content, rng).span("it"), "it")
        assert found.colours.ndim == 3
        if found.colours.size <= 2**20:
            assert as_mask(found, "it").shape == found.colours.shape[1:]

    return case


def text_with(folder, seeds, rng):
    encoding = rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"])
    content = garbled(rng.choice(seeds), rng).encode(encoding, "replace")
    return member_with(folder, damaged(content, rng) if rng.random() < 0.2 else content, rng)


def columns(folder):
    def case(rng):
        member = text_with(folder, TABLES, rng)
        with suppress(LonghaulError):
            contents_of(member, "it")
        with suppress(LonghaulError):
            assert np.isfinite(member.open(None, "it").read_all()).all()
        table = read_columns(member.span("it"), "it")
        table.require_order_of_frames()
        for place in table.axes():
            assert table.column(place).read_all().shape == (len(table.cells),)

    return case


def crops(folder):
    seed = "index,image,x,y,width,height,bkg\n0,a,0,1,2,3,0.5\n1,b.npz,4,5,2,3,7\n"

    def case(rng):
        for crop in read_crops(text_with(folder, [seed], rng).span("it"), "it"):
            assert min(crop.x, crop.y, crop.width - 1, crop.height - 1) >= 0

    return case


def run_lengths(folder):
    seeds = ["ImageId,ClassId,EncodedPixels\na.jpg,1,1 2 9 3\nb.jpg,2,\n"]
    seeds += ["ImageId_ClassId;EncodedPixels\na.jpg_3;4 4\na.jpg_4;-1\n"]

    def case(rng):
        span = text_with(folder, seeds, rng).span("it")
        for rows in read_run_lengths(span.head(span.length()), "it").values():
            numbers = [list(map(int, row.text.split())) for row in rows]
            mask = decode_mask(rows, (4, 5), "it").T.ravel()
            runs = (run for each in numbers for run in zip(each[::2], each[1::2], strict=True))
            assert set(np.flatnonzero(mask) + 1) == {a + n for a, b in runs for n in range(b)}

    return case


def hdf5(folder):
    def write(path, version, storage):
        with h5py.File(path, "w", libver=version) as file:
            file.create_dataset("g/a", data=STACK, **storage).attrs["units"] = "counts"
            file["title"], file["frames"] = "a scan", h5py.SoftLink("/g/a")

    def by_h5py(content):
        with h5py.File(io.BytesIO(content)) as file:
            return file["frames"][()]

    ways = [{}, {"chunks": (1, 8, 8), "maxshape": (None, 8, 8)}, {"compression": "gzip"}]
    seeds = [written(folder, write, v, way) for v in ("earliest", "v110") for way in ways]
    return opening(folder, seeds, "frames", by_h5py)


def hdf5_filters(folder):
    filters = hdf5plugin.Bitshuffle(), hdf5plugin.LZ4(), hdf5plugin.Blosc(), hdf5plugin.Zstd()
    ways = [{"data": STACK // 200, **each} for each in (*filters, {"compression": "lzf"})]
    return opening(folder, [written(folder, write_hdf5, {"a": way}) for way in ways])


def linked_files(folder):
    """Sound files. Returns their contents, by name."""
    layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
    layout[::2] = h5py.VirtualSource("even.h5", "a", (6, 8, 8))
    layout[1::2, :, :4] = h5py.VirtualSource(".", "odd", (6, 8, 8))[:, :, [0, 1, 2, 5]]
    write_hdf5(folder / "even.h5", {"a": FRAMES[::2]})
    write_hdf5(folder / "odd.h5", {"a": h5py.SoftLink("b"), "b": FRAMES[1::2]})
    write_hdf5(folder / "master.h5", {"frames": layout, "odd": h5py.ExternalLink("odd.h5", "/a")})
    return {path.name: path.read_bytes() for path in sorted(folder.glob("*.h5"))}


def links(folder):
    seeds = linked_files(folder)

    def case(rng):
        chosen = rng.choice(["master.h5", *seeds])
        for name, content in seeds.items():
            (folder / name).write_bytes(damaged(content, rng) if name == chosen else content)
        master = members_of(Listing(folder, dict.fromkeys(seeds, ("0", None))))["master.h5"]
        assert master.digest
        values_of(master.open("frames", "it"))

    return case


def scan_files(folder):
    detector = "entry_1/instrument_1/detector_1"
    more = {f"{detector}/basis_vectors": np.eye(2, 3) * 1e-4, f"{detector}/mask": 0 * GREY}
    more |= {f"{detector}/corner_position": [0, 0, 2.0], "entry_1/definition": "NXcxi_ptycho"}
    return [written(folder, write_hdf5, items) for items in (cxi() | more, nexus())]


def scans(folder):
    seeds = scan_files(folder)

    def case(rng):
        (folder / "it").write_bytes(damaged(rng.choice(seeds), rng))
        scan = read_scan(Span(folder / "it"), None, "it")
        assert not scan or all(0 < value < math.inf for value in scan.values.values())

    return case


def inspected(folder):
    """The whole command, on a file, a folder or an archive."""
    seeds = [*scan_files(folder), saved(np.savez, d=FRAMES, pos=POSITIONS, probe=GREY)]
    seeds += [b"MATLAB".ljust(116) + saved(scipy.io.savemat, {"d": FRAMES, "p": POSITIONS})[116:]]
    seeds += [saved(np.save, STACK), saved(tifffile.imwrite, FRAMES), *map(str.encode, TABLES)]
    seeds += [picture(GREY, "PNG"), b"https://example.org/a\nhttps://example.org/b\n"]

    def case(rng):
        shutil.rmtree(source := folder / "source", ignore_errors=True)
        source.mkdir()
        for number in range(count := rng.choice([1, 1, 3])):
            (source / f"{number}").write_bytes(damaged(rng.choice(seeds), rng))
        matlab._loaded.cache_clear()
        with redirect_stdout(io.StringIO()) as printed:
            inspect.run(Namespace(path=source if count > 1 else source / "0"))
        assert printed.getvalue().replace("\n", "").isprintable()

    return case


def skimmed(folder):
    """As an archive that is too large to unpack."""
    (inside := folder / "inside").mkdir()
    np.save(inside / "a", STACK)
    os.utime(inside / "a.npy", (10**9, 10**9))
    tar, zip_ = (
        Path(shutil.make_archive(folder / "a", kind, inside, "a.npy")).read_bytes()
        for kind in ("tar", "zip")
    )
    seeds = [zip_, tar, gzip.compress(tar, mtime=0), lzma.compress(tar)]

    def case(rng):
        (folder / "it").write_bytes(damaged(rng.choice(seeds), rng))
        sources.is_too_large(folder / "it")
        list(sources.list_large_archive(folder / "it"))

    return case


OURS = [npy, npz, matlab_5, matlab_7, tiff, png, pictures, columns, crops, run_lengths, skimmed]
THROUGH_HDF5 = [matlab_73, hdf5, hdf5_filters, links, scans, inspected]
TARGETS = {target.__name__: target for target in (*OURS, *THROUGH_HDF5)}
