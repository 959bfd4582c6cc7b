import bz2
import io
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from h5py import ExternalLink
from hdf5plugin import Bitshuffle
from PIL import Image

from longhaul.errors import LonghaulError
from longhaul.prepare.origin import Origin
from longhaul.shards import Dataset
from tests import scans
from tests.beamline import (
    DETECTOR,
    DETECTOR_PIXEL_M,
    DISTANCE_M,
    FRAMES,
    POSITIONS,
    TRANSLATION,
    WAVELENGTH_M,
    assert_is_the_scan,
    cxi,
    nexus,
    pixel_m,
    samples_at,
    translation,
    write_hdf5,
)
from tests.planned import Planned
from tests.undrawn import undrawn  # noqa: F401

SOURCE, MOVES, P = "entry_1/instrument_1/source_1", translation(POSITIONS), DETECTOR_PIXEL_M
STANDARD = {"frames": {"file": "scan"}, "positions": {"file": "scan"}}
EIGER = "scan7/id99/eiger"


def project_of(path, fields=STANDARD, **settings):
    dataset = {"files": {"scan": {"path": str(path)}}, "fields": fields, "workers": 1} | settings
    return Planned(path.with_name(f"{path.name}.project"), {"datasets": {"d": dataset}})


def prepared(project, over=None):
    project.run("prepare", "d", over)
    return Dataset(project.store / "prepare" / project.plan(over).datasets["d"].prepare.label)


def test_the_siemens_star_gives_the_same_bits_from_cxi_as_from_its_npz(real_data, tmp_path):
    packed = (real_data / "ptychography" / "siemens-star-small.npz.bz2").read_bytes()
    (tmp_path / "star.npz").write_bytes(content := bz2.decompress(packed))
    star = np.load(io.BytesIO(content))
    centred = np.fft.fftshift(star["data"][0], axes=(1, 2))
    write_hdf5(tmp_path / "frames.h5", {"a": {"data": centred, **Bitshuffle()}})
    items = cxi(ExternalLink("frames.h5", "/a"), star["scan"][0].astype(np.float64), 128)
    ours = prepared(project_of(write_hdf5(tmp_path / "star.cxi", items)))
    fields = scans.miniature({})["datasets"]["star"]["fields"]
    theirs = prepared(project_of(tmp_path / "star.npz", fields, prepare=["fftshift"]))
    assert len(ours) == 516
    np.testing.assert_equal(ours.read(slice(None)), theirs.read(slice(None)))
    assert Origin.of(ours.attributes).pixel_size_m == pytest.approx(pixel_m(128))


@pytest.mark.parametrize(
    "change",
    [
        {},
        {f"{DETECTOR}/data": FRAMES.astype(">u2"), "entry_1/data_1/data": None},
        {TRANSLATION: MOVES.T},
        {TRANSLATION: (MOVES * 1e6, {"units": "Micrometers"})},
        {TRANSLATION: [0.0, 0, 0], "entry_1/data_1/translation": MOVES},
        {f"{SOURCE}/energy": None, f"{SOURCE}/wavelength": WAVELENGTH_M},
        {f"{SOURCE}/energy": (np.full(12, 8000.0), {"units": "eV"})},
        {f"{DETECTOR}/distance": None, f"{DETECTOR}/corner_position": [4 * P, 4 * P, DISTANCE_M]},
        # A detector that is turned by a quarter: rows run along +x, and columns along -y.
        {
            f"{DETECTOR}/basis_vectors": [[P, 0, 0], [0, -P, 0]],
            f"{DETECTOR}/x_pixel_size": None,
            f"{DETECTOR}/y_pixel_size": None,
            TRANSLATION: MOVES[:, [1, 0, 2]] * [-1, 1, 1],
        },
        {f"{DETECTOR}/x_pixel_size": 2 * P, TRANSLATION: MOVES * [0.5, 1, 1]},
        {
            "entry_1/definition": "NXcxi_ptycho",
            f"{SOURCE}/energy": (3.0, {"units": "keV"}),
            "entry_1/instrument_1/beam_1/energy": (8.0, {"units": "keV"}),
            f"{DETECTOR}/data": FRAMES.reshape(3, 4, 8, 8),
            "entry/data/data": FRAMES[:2],
        },
    ],
)
def test_a_cxi_file_needs_only_to_be_named(tmp_path, change):
    assert_is_the_scan(samples_at(write_hdf5(tmp_path / "a.cxi", cxi() | change)))


def test_a_nexus_file_is_read_by_its_classes_units_and_vectors(tmp_path):
    assert_is_the_scan(samples_at(write_hdf5(tmp_path / "a.nxs", nexus())))


def test_an_eigers_numbered_files_are_one_stack_and_its_mask_counts(tmp_path):
    mask = np.zeros((8, 8), np.uint32)
    mask[0, :3] = 1, 1 << 8, 1 << 31
    items = nexus(None) | {f"{EIGER}/detectorSpecific/pixel_mask": mask}
    for number, frames in enumerate(np.split(FRAMES, [5, 10]), 1):
        write_hdf5(tmp_path / f"a_{number}.h5", {"a": {"data": frames, **Bitshuffle()}})
        items[f"scan7/data/data_{number:06}"] = ExternalLink(f"a_{number}.h5", "/a")
    expected = FRAMES.copy()
    expected[:, 0, :2] = 0
    assert_is_the_scan(samples_at(write_hdf5(tmp_path / "master.h5", items)), expected)
    write_hdf5(tmp_path / "b.h5", items | {"scan7/data/data_000004": ExternalLink("x.h5", "/a")})
    with pytest.raises(LonghaulError, match=r"data_000004 lies in x\.h5, which is missing"):
        samples_at(tmp_path / "b.h5")


def test_only_the_bits_that_cxi_calls_bad_clear_a_pixel(tmp_path):
    mask, expected = np.zeros((8, 8), np.uint32), FRAMES.astype(np.float32)
    mask[0], mask[1, :3] = (1, 2, 4, 8, 0x10, 0x80, 0x200, 0x400), (0x1000, 0x10000, 0x1001)
    expected[:, 0] = expected[:, 1, 2] = 0
    frames = np.where(expected, expected, np.nan)
    path = write_hdf5(tmp_path / "a.cxi", cxi(frames) | {f"{DETECTOR}/mask": mask})
    for field in ({}, {"array": f"{DETECTOR}/data"}, {"array": "/entry_1"}):
        assert_is_the_scan(samples_at(path, field), expected)
    unmasked = samples_at(path, {"mask": "none"}).read(0, len(frames))
    np.testing.assert_array_equal(unmasked["valid_pixels"], np.isfinite(frames))


def test_a_mask_may_be_one_for_each_frame_or_mark_the_good_pixels(tmp_path):
    path = write_hdf5(tmp_path / "a.cxi", cxi() | {"good": FRAMES < 900, "small": FRAMES[0, :4]})
    mask = {"file": "scan", "array": "good"}
    with pytest.raises(LonghaulError, match=r"marks \d\d% of the pixels.*`marks: good`"):
        samples_at(path, {"mask": mask})
    samples = samples_at(path, {"mask": mask | {"marks": "good"}})
    assert_is_the_scan(samples, FRAMES * (FRAMES < 900))
    with pytest.raises(LonghaulError, match=r"its mask .* has \(4, 8\)"):
        samples_at(path, {"mask": mask | {"array": "small"}})


@pytest.mark.parametrize(
    ("change", "field", "message"),
    [
        ({f"{SOURCE}/energy": 8000.0}, {}, "energy is 8000, which cannot be in J.*its energy_kev"),
        ({f"{DETECTOR}/distance": None}, {}, "Add `unit: m` .* or its distance_m"),
        ({f"{DETECTOR}/distance": [1.0, 2.0]}, {"unit": "m"}, "distance varies from 1 to 2"),
        ({TRANSLATION: (MOVES, {"units": "mm"})}, {"unit": "m"}, "unit is m, but the file says mm"),
        (
            {TRANSLATION: (MOVES, {"units": "steps"})},
            {},
            "have the unit steps, which is not a length",
        ),
        ({TRANSLATION: MOVES * 1e6}, {}, "cannot be a scan in pixels"),
        ({TRANSLATION: None, "entry_1/data_1/translation": None}, {}, "has no positions where"),
        ({"entry_2/instrument_1/name": "b"}, {}, "entries /entry_1, /entry_2. Say which"),
        ({"xyz": MOVES}, {"array": "xyz"}, r"shape \(12, 3\).*`axes: \[2, 1\]`"),
    ],
)
def test_what_a_file_leaves_open_is_named(tmp_path, change, field, message):
    with pytest.raises(LonghaulError, match=message):
        samples_at(write_hdf5(tmp_path / "a.cxi", cxi() | change), {}, field).positions()


def test_axes_and_geometry_in_the_config_correct_a_file(tmp_path):
    change = {TRANSLATION: MOVES[:, [1, 0, 2]] * [1e6, -1e6, 1], f"{SOURCE}/energy": 8000.0}
    path, field = (
        write_hdf5(tmp_path / "a.cxi", cxi() | change),
        {"axes": ["x", "-y"], "unit": "µm"},
    )
    for geometry in ({"energy_kev": 8}, {"pixel_size_m": pixel_m(8)}):
        assert_is_the_scan(samples_at(path, {}, field, geometry=geometry))


def test_geometry_is_in_the_key_when_it_decides_the_positions_and_is_never_passed_over(tmp_path):
    project = project_of(write_hdf5(tmp_path / "a.cxi", cxi()))
    farther, complaint = {"datasets.d.geometry.distance_m": 4}, "distance_m is 4, but .* file's 2"
    with pytest.raises(LonghaulError, match=complaint):
        prepared(project, farther)
    origin = Origin(**prepared(project).attributes, geometry={"distance_m": 4})
    with pytest.raises(LonghaulError, match=complaint):
        origin.assuming(origin)
    unit = {"datasets.d.fields.positions.unit": "m"}
    for over, expected in ((unit, POSITIONS), (unit | farther, POSITIONS / 2)):
        np.testing.assert_equal(prepared(project, over).read(slice(None))["positions"], expected)


@pytest.mark.parametrize("kind", ["table", "HDF5", "archive"])
def test_geometry_is_in_the_key_if_the_file_states_a_unit(tmp_path, kind):
    def project(unit):
        (folder := tmp_path / unit).mkdir()
        np.save(folder / "f.npy", FRAMES)
        (folder / "p.csv").write_text(table(f"y ({unit}),x ({unit})", columns=POSITIONS))
        write_hdf5(folder / "p.h5", {"p": (POSITIONS, {"units": unit})})
        fields = {"frames": "f", "positions": "p.h5" if kind == "HDF5" else "p.csv"}
        path = Path(shutil.make_archive(folder, "tar", folder)) if kind == "archive" else folder
        return project_of(path, {n: {"file": "scan", "member": m} for n, m in fields.items()})

    in_um, in_px, keys = project("um"), project("px"), set()
    for size in (1, 2):
        over = {"datasets.d.geometry.pixel_size_m": size * 1e-6}
        found = prepared(in_um, over).read(slice(None))["positions"]
        np.testing.assert_allclose(found, POSITIONS / size)
        keys.add(in_px.plan(over).datasets["d"].prepare.identity)
    # A plan cannot look into an archive.
    assert len(keys) == (2 if kind == "archive" else 1)


def test_a_single_frame_is_one_sample(tmp_path):
    path = write_hdf5(tmp_path / "a.cxi", cxi(FRAMES[0], POSITIONS[:1]))
    np.testing.assert_array_equal(samples_at(path).read(0, 1)["frames"], FRAMES[:1])


def test_positions_are_in_the_pixels_of_frames_as_they_are_reconstructed_tomorrow_too(tmp_path):
    scan = scans.simulated()
    padded = np.pad(scan["frames"].repeat(2, 1).repeat(2, 2), ((0, 0), (8, 8), (8, 8)))
    items = cxi(padded, scan["positions"], 64) | {"probe": scan["probe"]}
    path = write_hdf5(tmp_path / "a.cxi", items)
    config = scans.miniature({"path": str(path)})
    probe = {"file": "scan", "array": "probe"}
    reconstruct = {"reconstruct": {"probe": probe, "passes": 1, "max_misfit": 1}}
    steps = [{"bin": {"factor": 2}}, {"crop": {"size": 32}}, reconstruct, {"patches": {"size": 32}}]
    config["datasets"]["star"] |= {"fields": STANDARD, "prepare": steps, "workers": 1}
    config["datasets"]["a"] = {"files": {"new": {"path": str(path)}}, "workers": 1}
    config["datasets"]["b"] = config["datasets"]["a"] | {"fields": {"positions": {"file": "new"}}}
    config["experiments"]["star"]["infer"] = {"datasets": ["a", "b"]}
    project = Planned(tmp_path / "project", config)
    train = project.samples("star")["train"]
    found = [project.samples("star", place=place).read(train.indices) for place in "ab"]
    for batch in (train.read(slice(None)), *found):
        np.testing.assert_allclose(batch["positions"], scan["positions"][train.indices], atol=1e-8)


def table(header="x,y", separator=",", columns=POSITIONS[:, ::-1], form="{}"):
    rows = [separator.join(map(form.format, row)) for row in columns.tolist()]
    return "".join(f"{line}\n" for line in [header, *rows])


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "scan").mkdir()
    for number, frame in enumerate(FRAMES):
        tifffile.imwrite(folder / (f"f{number}.tif" if number % 5 else f"F{number}.TIF"), frame)
    (folder / "p.csv").write_text(table())
    return folder


def from_folder(folder, members="*.tif", **field):
    geometry = {"pixel_size_m": 2e-6}
    return samples_at(folder, {"members": members}, {"member": "p.csv"} | field, geometry=geometry)


NUMBERED = np.column_stack([np.arange(12), POSITIONS])
COUNTED = np.array([[n, *row] for n, row in enumerate(POSITIONS.tolist())], object)
IN_UM = POSITIONS[:, ::-1] * 2


@pytest.mark.parametrize(
    ("content", "field"),
    [
        (table(), {}),
        (table("x, y", ", "), {}),
        ("```\n" + table("x,y\n-,-") + "```\n", {}),
        (table().replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (table("X\tY", "\t").encode("utf-16"), {}),
        (table('"pos_x" ; "pos_y"', " ; ").encode("utf-16-be"), {}),
        ("sep=;\nScan 7;2024;12\n;\n" + table("x;y", ";").replace(".", ",") + ";\n\n", {}),
        (table('"x","y"', form='"{}"').replace(".", ",").replace("-", "−"), {}),
        ("# run 7\n" + table("# x y", " ", form="{:.18e}"), {}),
        (table("", "   ", POSITIONS), {}),
        (table("frame,Row,Col", columns=NUMBERED), {}),
        (table("", columns=NUMBERED * [1, -1, 1]), {"axes": [-2, 3]}),
        (table("Piezo A,Piezo B"), {"axes": ["piezo_b", "piezo a"]}),
        (table("x (µm),y (µm)", columns=IN_UM).encode("cp1252"), {"unit": "um"}),
        (table("x [mm]  y [mm]", " ", IN_UM / 1000, "{:.9f}"), {"unit": "mm"}),
        (table("x,y\nnm,nm", columns=IN_UM * 1000), {"unit": "nm"}),
        (table(columns=IN_UM * 1e-6), {"unit": "metres"}),
        (table("Motor X    Motor Y", " "), {}),
        (table("Stage X Stage Y", " "), {}),
        (table("Stage X\tStage Y", "  "), {}),
        (table("# x, y", " "), {}),
        (table("# Gold star, second try\n# Operator: A B", " ", POSITIONS), {}),
        (table("Piezo A   Piezo B", " "), {"axes": ["piezo_b", "piezo a"]}),
        (table("# x y", ","), {}),
        (table("% Columns: x y\n% second try", " "), {}),
        (table("#S 1 mesh\n#N 2\n#L sample x  sample y", " "), {}),
        (table("# x, y\nPiezo A,Piezo B"), {"axes": ["piezo_b", "piezo a"]}),
        (table("# rows, then columns, of scan 7", " ", POSITIONS), {}),
        (table(separator=" ").replace("\n", " # fine\n").replace(" # fine", "", 1), {}),
        (table().replace("\n", ",,\n") + "x,y,,\n# the end, or so, I think\n", {}),
        (table(",row,col", columns=COUNTED), {}),
        (table('"row" "col"', " ", COUNTED), {}),
        (table("x_um,y_um", columns=IN_UM), {}),
        (table("x um y um", " ", IN_UM), {}),
        (table("# X pos [um] Y position [um]", " ", IN_UM), {}),
        (table("# x y\n# um um", " ", IN_UM), {}),
        (table("# Units: microns\nx,y", columns=IN_UM), {}),
        (table("# positions in µm", " ", POSITIONS * 2), {}),
    ],
)
def test_images_in_a_folder_go_with_a_table_however_it_was_saved(folder, content, field):
    (folder / "p.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert_is_the_scan(from_folder(folder, **field))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table("a,b"), "has the columns a, b. Say which"),
        (table("", columns=NUMBERED), "has 3 columns. Say which"),
        (table() + "1,\n", "line 14, has '' for y"),
        (table("nan,1"), "line 1, has 'nan' for column 1"),
        (table() + "#DIV/0!,1\n", "line 14, has '#DIV/0!' for x"),
        (table() + "1,nan\n", "line 14, has 'nan' for y"),
        (table() + '"1,234",5\n', "line 14, has '1,234' for x, which may be a fraction or over"),
        (table("x;y", ";").replace(".", ",") + "1.234;5\n", "has '1.234' for x, which may be"),
        (table().replace(".", ","), "line 2, has more cells than the header"),
        (table("# X and then Y, of scan 7", " "), "2 columns, under the line '# X and then Y"),
        (table("n Sample X Sample Y", " ", NUMBERED), "3 columns, under the line 'n Sample X"),
        (table() + '1,"2\n3,4\n', "line 14, is not CSV"),
        (table("frame,y,x", columns=NUMBERED[::-1]), "line 3, has the frame 10.0 after 11.0"),
        (table() + "1,2\n", "frames has 12, positions has 13"),
    ],
)
def test_a_table_that_leaves_a_doubt_is_refused_by_its_line(folder, content, message):
    (folder / "p.csv").write_text(content)
    with pytest.raises(LonghaulError, match=re.escape(message).replace(r"\.\*", ".*")):
        from_folder(folder)


def test_a_stack_may_be_of_pngs_or_of_several_stacks(folder):
    for number, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(folder / f"{number}.png")
    for number, frames in enumerate(np.split(FRAMES, [3, 8]), 9):
        pages = [Image.fromarray(frame) for frame in frames]
        options = {"save_all": True, "append_images": pages[1:], "compression": "tiff_lzw"}
        pages[0].save(folder / f"line{number}.tiff", **options)
        np.save(folder / f"line{number}.npy", np.asfortranarray(frames.astype(">u2")))
    for members in ("*.png", "line*.tiff", "line*.npy"):
        assert_is_the_scan(from_folder(folder, members))


def test_a_changed_image_is_seen_and_an_odd_one_is_named(folder):
    fields = {"frames": {"file": "scan", "members": "*"}}
    project = project_of(folder, fields | {"positions": {"file": "scan", "member": "p.csv"}})
    np.testing.assert_equal(prepared(project).read(slice(None))["frames"], FRAMES)
    tifffile.imwrite(folder / "f7.tif", FRAMES[0])
    np.testing.assert_equal(prepared(project)[7]["frames"], FRAMES[0])
    tifffile.imwrite(folder / "f7.tif", FRAMES[0, 1:])
    with pytest.raises(LonghaulError, match=r"f7\.tif\) holds uint16 of shape \(7, 8\)"):
        prepared(project)
