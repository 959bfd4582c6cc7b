"""`longhaul onnx`, with each file run in onnxruntime at other batch sizes than was traced."""

import json
import logging
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from longhaul.cli import main
from longhaul.cli.exporting.frames import FrameSteps
from longhaul.cli.exporting.graph import graph_of
from longhaul.config.dataset import Recipe
from longhaul.config.models import ModelChoice
from longhaul.durable import file_digest
from longhaul.prepare.detector import Detector
from longhaul.prepare.origin import Origin
from longhaul.prepare.packed import PackedArray
from longhaul.trained import TrainedModel, load_model, save_model
from longhaul.training.model import Model

OWN = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 3)

    def forward(self, frames):
        return self.dense(frames)

class Two(Net):
    def forward(self, frames, positions):
        values = self.dense(frames.mul_(2).reshape(len(frames), -1, 4)).mean(1)
        wave = torch.complex(values[:, :2], positions)
        return {"frames": values, "mean": values + 1, "wave": wave, "penalty": torch.ones(2)}

class Branching(Net):
    def forward(self, frames):
        return self.dense(frames if frames.sum() > 0 else -frames)

class Looping(Net):
    def forward(self, frames):
        return torch.stack([self.dense(frame) for frame in frames])

class Exotic(Net):
    def forward(self, frames):
        return torch.linalg.svdvals(self.dense(frames))
"""
GEOMETRY = {"energy_kev": 10, "distance_m": 2, "detector_pixel_m": 55e-6}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("exported_nets.py").write_text(OWN)
    yield
    sys.modules.pop("exported_nets", None)


@pytest.fixture
def longhaul(monkeypatch, capfd):
    def run(*arguments):
        # Given pytest's handler, torch would write out every graph that it makes.
        monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
        monkeypatch.setattr(sys, "argv", ["longhaul", "onnx", *arguments])
        return main(), *capfd.readouterr()

    return run


def steps_of(steps):
    return Recipe.model_validate({"prepare": steps}).frame_steps


def saved(model, shapes, steps=(), raw=(), detector=None):
    """Writes model.pt, with weights under which the outputs depend on the inputs."""
    settings = ModelChoice.model_validate({"model": model}).model
    code = (model["name"],) if ":" in model["name"] else ()
    if code:
        settings = settings.planned_as(code[0], {"nets": file_digest(Path("exported_nets.py"))})
    origin = Origin(grid=(1,), raw_frame_shape=raw, geometry=GEOMETRY, detector=detector)
    origin = origin.after(steps_of(steps))
    trained = TrainedModel(settings, shapes, origin, 3, {}, code)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        for kind in (Model, torch.nn.Module, *Model.__subclasses__()):
            patch.setattr(kind, "load_state_dict", lambda *_: None)
        weights = trained.built().state_dict()
    for values in weights.values():
        if values.is_floating_point():
            values += 0.1 * (torch.randn if values.ndim > 1 else torch.rand)(values.shape)
    if "root_spread" in weights:
        weights["root_spread"].fill_(5)
    save_model(Path("model.pt"), replace(trained, weights=weights), lambda: None)
    return load_model("model.pt", code)


def own(name, steps=(), raw=(), **settings):
    shapes = {"frames": (4, 4), "positions": (2,), "labels": (4, 3)}
    return saved({"name": f"exported_nets.py:{name}", **settings}, shapes, steps, raw)


def opened(path="model.onnx"):
    """From its bytes, so that it can lean on no other file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    content = Path(path).read_bytes()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def counts(*shape, most=200):
    return np.random.default_rng(0).integers(0, most, shape).astype(np.uint16)


def assert_agrees(session, model, field, samples, names, within=1e-4):
    assert [each.name for each in session.get_outputs()] == names
    for some in (samples[:1], samples):
        found = session.run(None, {field: some.astype(np.float32)})
        for ours, theirs in zip(found, model.predict(some), strict=True):
            np.testing.assert_allclose(ours, theirs, within, within, equal_nan=False)
    assert all(np.ptp(each.astype(float), axis=0).max() > 10 * within for each in found)


def assert_refused(result, *words):
    code, out, err = result
    assert (code, out) == (1, "")
    assert err.startswith("Error: ")
    assert err.count("\n") == 1
    assert all(word in err for word in words), err
    assert not [*Path().glob("*.onnx"), *Path().glob(".*")]


@pytest.mark.parametrize("design", ["fast", "separable", "published"])
def test_ptychonn_takes_raw_frames_and_says_how_they_were_measured(longhaul, design):
    steps = [
        {"threshold": {"below": 20, "above": 190}},
        {"crop": {"size": [42, 38], "centre": [22, 25]}},
        {"bin": {"factor": 2}},
        "fftshift",
        {"cast": {"dtype": "uint16"}},
        {"resize": {"size": 16}},
    ]
    chosen = {"name": "ptychonn", "design": design, "width": 2}
    model = saved(chosen, {"frames": (16, 16)}, steps, (48, 48))
    code, out, err = longhaul("model.pt")
    assert (code, err) == (0, "")
    assert "input  frames: float32, batch×48×48" in out
    assert "raw frames, and runs: threshold, crop, bin, fftshift, cast, resize." in out
    session = opened()
    assert_agrees(session, model, "frames", counts(5, 48, 48), ["amplitude", "phase"])

    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["format"], metadata["format_version"]) == ("longhaul-onnx", "1")
    assert (metadata["takes"], metadata["source_sha256"]) == ("raw", file_digest(Path("model.pt")))
    assert json.loads(metadata["frame_steps"]) == list(model.origin.frame_steps)
    assert json.loads(metadata["geometry"]) == GEOMETRY | {
        "pixel_size_m": model.origin.pixel_size_m
    }
    assert b"network.py" not in Path("model.onnx").read_bytes()


@pytest.mark.parametrize("design", ["published", "compact"])
def test_autophasenn_takes_prepared_volumes_and_blank_ones_too(longhaul, design):
    settings = {"name": "autophasenn", "design": design, "size": 32, "width": 2, "scale": "peak"}
    model = saved(settings, {"magnitude": (32, 32, 32)})
    code, out, _ = longhaul("model.pt", "elsewhere/crystals.onnx")
    assert code == 0
    assert "PREPARED samples of magnitude" in out
    volumes = counts(3, 32, 32, 32)
    volumes[1] = 0
    volumes[2, :16] = 0
    session = opened("elsewhere/crystals.onnx")
    assert_agrees(session, model, "magnitude", volumes, ["amplitude", "phase"])


def unet(shape, **settings):
    small = {"name": "unet", "width": 4, "depth": 1, "image_shape": [8, 12]}
    return saved(small | settings, {"image": shape})


def test_unet_normalises_and_tiles_images_of_the_size_that_it_was_trained_on(longhaul):
    model = unet((2, 19, 30), num_classes=3)
    assert longhaul("model.pt")[0] == 0
    images = counts(3, 2, 19, 30)
    images[1] = 77
    assert_agrees(opened(), model, "image", images, ["classes", "confidence"], within=1e-3)


@pytest.mark.parametrize(
    ("shape", "taken", "loss", "normalise"),
    [
        ((5, 21), (5, 21), "bce", "zero_one"),
        ((3, None, None), (3, 8, 12), "multilabel_bce", "zero_centered"),
    ],
)
def test_unets_graph_follows_its_other_settings(shape, taken, loss, normalise):
    model = unet(shape, loss=loss, normalise=normalise)
    graph, images = graph_of(model), counts(3, *taken).astype(np.float32)
    assert graph.inputs == {"image": taken}
    assert "257" in graph.notes[-1]
    for ours, theirs in zip(graph.module(torch.tensor(images)), model.predict(images), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs, atol=1e-3)


@pytest.mark.parametrize(
    "steps",
    [
        [{"crop": {"margin": 2}}, "fftshift"],
        [{"bin": {"factor": [3, 5]}}],
        [{"resize": {"size": [4, 31]}}],
        [{"threshold": {"above": 9.5}}, {"cast": {"dtype": "int8"}}],
        [{"cast": {"dtype": "float16"}}, {"threshold": {"below": 0.1}}],
        [{"cast": {"dtype": "float64"}}],
    ],
)
def test_the_traced_steps_equal_those_of_preparing(steps):
    expected = frames = counts(2, 3, 9, 15).astype(np.float32) / 10
    for step in steps_of(steps):
        expected = step.apply(expected)
    found, _ = FrameSteps(steps_of(steps), frames.shape[1:], None)(torch.tensor(frames))
    np.testing.assert_allclose(found, expected.astype(np.float32), rtol=1e-5, strict=True)


def test_the_graph_leaves_out_the_pixels_and_frames_that_predict_does(longhaul):
    gap = np.tile(np.arange(64) == 20, (64, 1))
    detector = Detector(bad=PackedArray.of(gap), saturation=190, marks_by_sign=True)
    chosen, steps = {"name": "ptychonn", "width": 2}, ["fftshift", {"bin": {"factor": 4}}]
    model = saved(chosen, {"frames": (16, 16)}, steps, (64, 64), detector)
    assert longhaul("model.pt")[0] == 0
    frames = counts(3, 64, 64).astype(np.float32)
    frames[0, :3, 5], frames[2] = (np.nan, -1, 2**32 - 1), 0
    found = opened().run(None, {"frames": frames})
    np.testing.assert_allclose(found, model.predict(frames), 1e-4, 1e-4)
    assert np.isnan(found[1]).any(axis=(1, 2)).tolist() == [False, False, True]
    frames[:, gap], frames[0, :3, 5] = 7, 195
    np.testing.assert_array_equal(opened().run(None, {"frames": frames}), found)


def test_an_own_model_is_run_only_if_it_is_named(longhaul):
    model = own("Net", [{"cast": {"dtype": "float16"}}, {"crop": {"margin": 1}}], (6, 6))
    del sys.modules["exported_nets"]
    assert_refused(longhaul("model.pt"), "model.pt", "--code exported_nets.py:Net")
    assert "exported_nets" not in sys.modules
    assert longhaul("model.pt", "--code", "exported_nets.py:Net")[0] == 0
    assert_agrees(opened(), model, "frames", counts(5, 6, 6, most=60000), ["output"], within=2e-5)
    assert str(Path.cwd()).encode() not in Path("model.onnx").read_bytes()


def test_an_own_model_may_have_several_inputs_and_complex_outputs(longhaul):
    model = own("Two", input=["frames", "positions"])
    assert longhaul("model.pt", "--code", "exported_nets.py:Two")[0] == 0
    given = {"frames": np.float32(counts(5, 4, 4)), "positions": np.float32(counts(5, 2))}
    session = opened()
    assert [each.name for each in session.get_outputs()] == ["frames_out", "mean", "wave"]
    expected = model.network()(*map(torch.tensor, given.values()))
    expected = expected["frames"], expected["mean"], torch.view_as_real(expected["wave"])
    for ours, theirs in zip(session.run(None, given), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-3)
    assert session.get_modelmeta().custom_metadata_map["complex_outputs"] == '["wave"]'


def test_with_an_own_step_it_takes_prepared_frames_and_says_so(longhaul):
    model = own("Net", [{"bin": {"factor": 2}}, "steps.py:flatten"], (8, 8))
    with Path("exported_nets.py").open("a") as code:
        code.write("# edited\n")
    words = ("model.pt", "--code", "exported_nets.py:Net")
    assert_refused(longhaul(*words), "exported_nets.py has changed", "--allow-edited")
    code, out, _ = longhaul(*words, "--allow-edited")
    assert code == 0
    assert "PREPARED frames, not raw ones: the step steps.py:flatten" in out
    session, frames = opened(), np.float32(counts(3, 4, 4))
    assert session.get_modelmeta().custom_metadata_map["takes"] == "prepared"
    expected = replace(model, allow_edited=True).network()(torch.tensor(frames)).detach()
    np.testing.assert_allclose(session.run(None, {"frames": frames})[0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("Branching", "depends on a tensor's"), ("Looping", "some batch sizes"), ("Exotic", "svd")],
)
def test_a_model_that_onnx_cannot_hold_is_refused_in_one_line(longhaul, name, cause):
    own(name)
    result = longhaul("model.pt", "--code", f"exported_nets.py:{name}")
    assert_refused(result, "model.pt cannot be exported", cause)


def test_complex_frames_are_refused(longhaul):
    own("Net", [{"cast": {"dtype": "complex64"}}, "fftshift"])
    assert_refused(longhaul("model.pt", "--code", "exported_nets.py:Net"), "model.pt", "complex")


def test_a_missing_damaged_foreign_or_newer_file_is_named(longhaul):
    assert_refused(longhaul("model.pt"), "model.pt does not exist")
    assert_refused(longhaul("."), ". is not a file")
    own("Net")
    Path("model.pt").write_bytes(Path("model.pt").read_bytes()[:-100])
    assert_refused(longhaul("model.pt"), "model.pt is damaged")
    for record in ({"weights": {}}, {"format": "longhaul-model", "format_version": 1}):
        torch.save(record, "model.pt")
        assert_refused(longhaul("model.pt"), "model.pt", "is no longhaul model")
    torch.save({"format": "longhaul-model", "format_version": 99}, "model.pt")
    assert_refused(longhaul("model.pt"), "model.pt", "Upgrade longhaul")


@pytest.mark.parametrize("place", [".", "model.pt", "last.pt", "exported_nets.py/model.onnx"])
def test_a_place_that_cannot_be_written_is_named(longhaul, place):
    unet((8, 12))
    before = Path("model.pt").read_bytes()
    result = longhaul("model.pt", place)
    assert_refused(result, f"{place} cannot be written")
    assert Path("model.pt").read_bytes() == before


def test_a_full_disk_leaves_the_earlier_file(longhaul, monkeypatch):
    def fill(path, content):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    unet((8, 12))
    Path("mine").write_text("whole")
    assert_refused(longhaul("model.pt", "mine"), "a file that longhaul did not make")
    assert longhaul("model.pt", "earlier")[0] == 0
    earlier = Path("earlier").read_bytes()
    monkeypatch.setattr(Path, "write_bytes", fill)
    result = longhaul("model.pt", "earlier")
    assert_refused(result, "earlier cannot be written: No space left")
    assert (Path("earlier").read_bytes(), Path("mine").read_text()) == (earlier, "whole")


@pytest.mark.parametrize("library", ["onnx", "onnxscript"])
def test_without_the_extra_it_says_what_to_install(longhaul, monkeypatch, library):
    Path("model.pt").touch()
    monkeypatch.setitem(sys.modules, library, None)
    assert_refused(longhaul("model.pt"), "model.pt", "pip install onnx onnxscript")
