import pytest
import torch

from longhaul.errors import LonghaulError
from longhaul.models.ptychonn.network import PublishedPtychoNN
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.training.finetuning import read_weights, start_from
from longhaul.training.model import learnt
from tests.training.toys import Noisy, Plain


def started(model, stored, path, **options):
    torch.save(stored, path, **options)
    return start_from(model, read_weights(path, "init_from"), "init_from")


@pytest.mark.parametrize(("prefix", "zipped"), [("", True), ("module.", True), ("", False)])
def test_a_state_dict_gives_its_parameters_and_running_statistics(tmp_path, prefix, zipped):
    theirs, ours = Noisy(), Noisy()
    theirs.layers(torch.rand(4, 1, 3))
    stored = {prefix + name: values for name, values in theirs.state_dict().items()}
    digest = started(ours, stored, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert digest != started(ours, Noisy().state_dict(), tmp_path / "w.pt")


def test_what_was_calibrated_is_left_behind_so_the_frames_may_be_of_another_size(tmp_path):
    settings = PtychoNNSettings(name="ptychonn", design="published", width=1)
    theirs, ours = (PublishedPtychoNN(settings, shape) for shape in [(8, 8), (16, 16)])
    theirs.flux.fill_(7)
    started(ours, theirs.state_dict(), tmp_path / "w.pt")
    torch.testing.assert_close(learnt(ours), learnt(theirs), rtol=0, atol=0)
    assert ours.flux == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w | {"layers.0.bias": torch.ones(5)}, r"0\.bias of shape \(5,\), .* needs \(4,"),
        (lambda w: w | {"layers.0.bias": torch.ones(4) / 0}, "not finite"),
        (lambda w: w | {"extra": torch.ones(1)}, "has extra, which this model lacks"),
        (lambda w: dict(list(w.items())[1:]), r"lacks layers\.0\.weight"),
        (lambda w: {"state_dict": w, "epoch": 3}, "something other than weights"),
        (lambda w: torch.nn.Linear(1, 1), "something other than weights"),
    ],
)
def test_weights_that_do_not_fit_get_a_clear_error(tmp_path, change, message):
    with pytest.raises(LonghaulError, match=f"^init_from.*{message}"):
        started(Plain(), change(Plain().state_dict()), tmp_path / "w.pt")


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda _: b"", lambda _: b"a,b\n1,2"])
def test_a_file_that_is_not_weights_gets_a_clear_error(tmp_path, damage):
    torch.save(Plain().state_dict(), path := tmp_path / "w.pt")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LonghaulError, match=r"w\.pt is damaged"):
        read_weights(path, "init_from")
