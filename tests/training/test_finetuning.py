import argparse
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from longhaul.errors import LonghaulError
from longhaul.models.autophasenn.network import AutoPhaseNN
from longhaul.models.autophasenn.settings import AutoPhaseNNSettings
from longhaul.models.ptychonn.network import PublishedPtychoNN
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.preemption import Paused
from longhaul.training.finetuning import freeze, load_pretrained
from longhaul.training.finetuning_settings import InitWeights
from longhaul.training.model import trained_tensors, weights_of
from longhaul.training.pretrained import read_weights
from tests.models.test_crystal_network import as_published
from tests.training.toys import Allocation, Noisy, Plain, build, fit

CALLS = []


def note_a_call():
    CALLS.append(True)


class CallsWhenLoaded:
    def __reduce__(self):
        return note_a_call, ()


class AttributeDict(dict):
    pass


@pytest.fixture
def load(tmp_path):
    def loaded(model, stored, save=torch.save, **choice):
        save(stored, path := tmp_path / "w.pt")
        return load_pretrained(model, path, "init", InitWeights(**choice))

    return loaded


def trained(kind=Noisy):
    model = kind()
    model.layers(torch.rand(4, 1, 3))
    return weights_of(model)


def prefixed(prefix, weights):
    return {prefix + name: values for name, values in weights.items()}


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def in_old_format(stored, path):
    torch.save(stored, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("save", [torch.save, in_old_format, safetensors.torch.save_file])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "module._orig_mod."])
def test_a_state_dict_gives_its_parameters_and_running_statistics(load, prefix, save):
    theirs, ours = trained(), Noisy()
    digest = load(ours, prefixed(prefix, theirs), save)
    assert_equal(ours.state_dict(), theirs)
    assert digest == load(Noisy(), theirs) != load(ours, trained())


def test_a_checkpoint_gives_its_state_dict_and_runs_none_of_its_objects(load):
    theirs, ours = trained(), Noisy()
    stored = {
        "args": argparse.Namespace(lr=0.1, more=CallsWhenLoaded()),
        "hyper_parameters": AttributeDict(width=4),
        "counts": defaultdict(list, a=[1]),
        "best": np.float64(0.5),
        "metrics": {"loss": torch.tensor(0.5)},
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
        "training": {"state_dict": theirs},
    }
    load(ours, stored)
    assert_equal(ours.state_dict(), theirs)
    assert not CALLS


def test_one_of_several_state_dicts_has_to_be_chosen(load):
    stored, ours = {"model": trained(), "ema": {"module": trained()}}, Noisy()
    for choice in ({}, {"key": "other"}):
        with pytest.raises(LonghaulError, match=r"Set init_weights.key to model or ema\.module"):
            load(ours, stored, **choice)
    load(ours, stored, key="ema.module")
    assert_equal(ours.state_dict(), stored["ema"]["module"])


@pytest.mark.parametrize("strided", [False, True])
def test_a_checkpoint_in_the_layout_of_the_autophasenn_authors_predicts_as_theirs(load, strided):
    theirs, volumes = as_published(2, strided), torch.rand(2, 1, 32, 32, 32)
    optimizer = torch.optim.Adam(theirs.parameters())
    theirs.decoder1(theirs.encoder(volumes)).sum().backward()
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 1e-4, 1e-3, np.floor(6.0))
    stored = {
        "epoch": 1,
        "model_state_dict": theirs.state_dict(),
        "optimizer_state_dict": optimizer.state_dict(),
        # In torch 1, this bound method brought the scheduler and its optimizer into the file.
        "scheduler": scheduler.state_dict() | {"scale_fn": scheduler.get_last_lr},
        "training_losses_ft": [torch.tensor(0.5)],
    }
    kinds = {"down": "stride", "up": "transposed"} if strided else {}
    ours = AutoPhaseNN(AutoPhaseNNSettings(name="autophasenn", size=32, width=2, **kinds))
    load(ours, stored)
    code = theirs.eval().encoder(volumes)
    amplitude, phase = ours.eval()(volumes[:, 0])
    torch.testing.assert_close(amplitude, theirs.decoder1(code)[:, 0])
    torch.testing.assert_close(phase, torch.pi * theirs.decoder2(code)[:, 0])


def test_what_was_calibrated_is_left_behind_so_the_frames_may_be_of_another_size(load):
    settings = PtychoNNSettings(name="ptychonn", design="published", width=1)
    theirs, ours = (PublishedPtychoNN(settings, shape) for shape in [(8, 8), (16, 16)])
    theirs.flux.fill_(7)
    load(ours, theirs.state_dict())
    assert_equal(trained_tensors(ours), trained_tensors(theirs))
    assert ours.flux == 1


@pytest.mark.parametrize(
    "choice",
    [{"exclude": ["layers.4", "aux"]}, {"include": ["layers.0.", "*.2"]}],
    ids=["exclude", "include"],
)
def test_a_part_is_loaded_under_other_names_and_the_rest_is_left(load, choice):
    theirs, ours = trained(), Noisy()
    stored = {name.replace("layers", "net.body"): values for name, values in theirs.items()}
    stored |= {"net.body.4.weight": torch.ones(9, 8), "net.aux": torch.ones(1)}
    head = {name: values for name, values in weights_of(ours).items() if ".4." in name}
    load(ours, stored, rename={"net.": "", "net.body": "layers"}, **choice)
    assert_equal(ours.state_dict(), theirs | head)


def test_tied_weights_need_one_of_their_names_and_must_agree(load):
    ours = Plain()
    ours.layers = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    ours.layers[1].weight = ours.layers[0].weight
    load(ours, {"layers.1.weight": torch.eye(2)})
    assert ours.layers[0].weight.equal(torch.eye(2))
    with pytest.raises(LonghaulError, match="ties together"):
        load(ours, {"layers.0.weight": torch.ones(2, 2), "layers.1.weight": torch.eye(2)})


def bias(values):
    return lambda weights: weights | {"layers.0.bias": values}


@pytest.mark.parametrize(
    ("change", "choice", "message"),
    [
        (bias(torch.ones(5)), {}, r"0\.bias of shape \(5,\), .* needs \(4,.*exclude"),
        (bias(torch.ones(4) / 0), {}, "not finite"),
        (bias(torch.ones(4) * 1j), {}, "as torch.complex64"),
        (bias(torch.ones(4, dtype=torch.int8)), {}, "as torch.int8"),
        (bias(torch.ones(4, device="meta")), {}, "no dense tensor"),
        (lambda w: w | {"extra": torch.ones(1)}, {}, "has extra, which this model lacks"),
        (lambda w: dict(list(w.items())[1:]), {}, r"lacks layers\.0\.weight"),
        (lambda w: prefixed("model.", w), {}, 'rename to {model: ""}'),
        (lambda w: {n[7:]: t for n, t in w.items()}, {}, 'rename to {"": layers}'),
        (lambda w: nn.Linear(1, 1), {}, "something other than weights"),
        (dict, {"exclude": "layer"}, "exclude has layer, which matches no .* begin with layers"),
        (dict, {"include": "layers.1"}, "include has layers.1, which matches no"),
        (dict, {"exclude": "*"}, "nothing to load"),
        (dict, {"rename": {"lay": "x"}}, "rename has lay, which matches no"),
        (dict, {"rename": {"layers.0": "layers.3"}}, "two weights the name layers.3"),
        (dict, {"key": "model"}, "plain state dict"),
    ],
)
def test_weights_that_do_not_fit_get_a_clear_error(load, change, choice, message):
    with pytest.raises(LonghaulError, match=f"^init.*{message}"):
        load(Plain(), change(trained(Plain)), **choice)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda _: b"", lambda _: b"a,b\n1,2"])
def test_a_file_that_is_not_weights_gets_a_clear_error(tmp_path, damage, save):
    save(Plain().state_dict(), path := tmp_path / "w.pt")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LonghaulError, match=r"w\.pt is damaged"):
        read_weights(path, "init_from")


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [(["layers.0", "layers.2"], (".0.", ".2.")), (["*.running_*"], ("running", "tracked"))],
)
def test_frozen_layers_keep_every_bit_under_weight_decay_and_a_stop(data, apart, patterns, kept):
    def frozen():
        freeze(model := build(), patterns, "freeze")
        return model

    before, folder = weights_of(build()), apart()
    unbroken = fit(data, apart(), frozen(), weight_decay=0.1)
    for name, values in unbroken["last"].items():
        assert (values == before[name].tolist()) == any(part in name for part in kept), name
    with pytest.raises(Paused):
        fit(data, folder, frozen(), Allocation(9), weight_decay=0.1)
    assert fit(data, folder, frozen(), weight_decay=0.1) == unbroken


@pytest.mark.parametrize(("pattern", "message"), [("head", "matches no"), ("*", "no parameter")])
def test_freezing_nothing_or_everything_is_an_error(pattern, message):
    with pytest.raises(LonghaulError, match=f"^freeze.*{message}"):
        freeze(Noisy(), [pattern], "freeze")
