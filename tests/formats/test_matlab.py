import os
import signal
from pathlib import Path

import numpy as np
import pytest
import scipy.io

from longhaul.errors import LonghaulError
from longhaul.formats.members import Member
from tests.beamline import FRAMES, POSITIONS, assert_is_the_scan, samples_at, write_matlab_73

# SciPy's own tests bring files that MATLAB itself wrote.
FROM_MATLAB = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
PROBE = (FRAMES[0, :5] + 1j * FRAMES[1, :5]).astype(np.complex64)
WRITERS = {
    "5": scipy.io.savemat,
    "7": lambda path, variables: scipy.io.savemat(path, variables, do_compression=True),
    "7.3": write_matlab_73,
}


@pytest.fixture(params=WRITERS)
def saved(request, tmp_path):
    def save(**variables):
        WRITERS[request.param](tmp_path / "a.mat", variables)
        return tmp_path / "a.mat"

    return save


def test_an_array_has_matlabs_shape_and_type_in_every_version(saved):
    member = Member(saved(p={"probe": PROBE, "q": {"bad": FRAMES[0] > 500}}, n=3.0), "")
    for name, expected in (("p.probe", PROBE), ("/p/q/bad", FRAMES[0] > 500), ("n", [[3.0]])):
        np.testing.assert_array_equal(member.open(name, "it").read_all(), expected, strict=True)
    with pytest.raises(LonghaulError, match=r"holds p\.probe, p\.q\.bad\. Say which"):
        member.open(None, "it")
    with pytest.raises(LonghaulError, match=r"no array p\. Name one of: .*p\.probe"):
        member.open("p", "it")


@pytest.mark.parametrize("axis", [0, -1])
def test_frames_may_be_stacked_on_the_first_axis_or_the_last(saved, axis):
    path = saved(dp=np.moveaxis(FRAMES, 0, axis), pos=POSITIONS.T, ppY=POSITIONS[:, :1])
    assert_is_the_scan(samples_at(path, {"array": "dp"}, {"array": "pos"}))


def test_a_stack_that_could_be_read_from_either_end_has_to_say(saved):
    y, x = POSITIONS.T
    path = saved(dp=np.moveaxis(FRAMES[:, :5], 0, -1), y=y[:, None], x=x[None])
    with pytest.raises(LonghaulError, match=r"size \(5, 8, 12\).*`sample_axes` to -1"):
        samples_at(path, {"array": "dp"}, {"axes": ["y", "x"]})
    samples = samples_at(path, {"array": "dp", "sample_axes": -1}, {"axes": ["y", "x"]})
    assert_is_the_scan(samples, FRAMES[:, :5])


def test_a_cut_off_file_is_named(saved):
    path = saved(dp=FRAMES)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(LonghaulError, match=r"^it is a damaged or cut-off"):
        Member(path, "").open(None, "it").read_all()


def test_version_4_is_read(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"probe": PROBE, "note": "text"}, format="4")
    np.testing.assert_array_equal(Member(tmp_path / "a.mat", "").open(None, "it").read_all(), PROBE)


def test_a_crash_of_scipys_reader_is_one_error(tmp_path, monkeypatch):
    scipy.io.savemat(tmp_path / "a.mat", {"probe": PROBE})
    monkeypatch.setattr(scipy.io, "loadmat", lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(LonghaulError, match=r"^it is a damaged MATLAB file"):
        Member(tmp_path / "a.mat", "").open(None, "it")


ANGLES = np.pi / 4 * np.arange(9.0)[None]


@pytest.mark.skipif(not FROM_MATLAB.is_dir(), reason="this SciPy came without its tests' data")
@pytest.mark.parametrize(
    ("file", "array", "expected"),
    [
        ("test3dmatrix_6.1_SOL2", None, np.arange(1.0, 25).reshape(2, 3, 4, order="F")),
        ("test3dmatrix_7.4_GLNX86", None, np.arange(1.0, 25).reshape(2, 3, 4, order="F")),
        ("testcomplex_4.2c_SOL2", None, np.exp(1j * ANGLES)),
        (
            "teststruct_7.4_GLNX86",
            "teststruct.complexfield",
            np.array([[2**0.5, np.e, np.pi]]) * (1 + 1j),
        ),
        ("teststructnest_7.4_GLNX86", "teststructnest.one", np.array([[1.0]])),
        ("testcomplex_7.4_GLNX86", None, np.exp(1j * ANGLES)),
        ("testhdf5_7.4_GLNX86", "testdouble", ANGLES),
        ("teststruct_6.1_SOL2", "teststruct.doublefield", np.array([[2**0.5, np.e, np.pi]])),
        ("testcell_7.4_GLNX86", "testcell", "of class cell, not a full array"),
        ("testsparse_7.4_GLNX86", "testsparse", "is sparse, not a full array"),
    ],
)
def test_files_that_matlab_wrote(file, array, expected):
    member = Member(FROM_MATLAB / f"{file}.mat", "")
    if isinstance(expected, str):
        with pytest.raises(LonghaulError, match=expected):
            member.open(array, "it")
    else:
        found = member.open(array, "it").read_all()
        np.testing.assert_allclose(found, expected, atol=1e-15, strict=True)
