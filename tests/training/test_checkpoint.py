import os
from contextlib import suppress
from itertools import count

import pytest
import torch

from longhaul.preemption import Paused
from longhaul.store.folders import TaskFolder
from longhaul.training.checkpoint import Checkpoints
from tests.training.toys import STEPS, Allocation, fit


def opened(folder, digest="a"):
    return Checkpoints(TaskFolder(folder), {"samples": digest}, lambda: None)


def test_any_changed_byte_or_cut_leads_to_the_checkpoint_before(folder, caplog):
    checkpoints, latest = opened(folder), folder / "work" / "checkpoint.pt"
    for number in (1, 2, 3):
        checkpoints.save({"number": number, "weights": torch.ones(3)})
    sound = latest.read_bytes()
    assert opened(folder).load()["number"] == torch.load(latest)["state"]["number"] == 3
    assert not caplog.text
    for place in range(0, len(sound), 5):
        flipped = sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :]
        for damaged in (flipped, sound[:place]):
            latest.write_bytes(damaged)
            assert opened(folder).load()["number"] == 2
    assert "checkpoint.pt is damaged" in caplog.text

    # The damaged one must not become the one before.
    (checkpoints := opened(folder)).load()
    checkpoints.save({"number": 4})
    latest.unlink()
    assert opened(folder).load()["number"] == 2


@pytest.mark.parametrize("can_link", [True, False])
def test_between_any_two_file_operations_a_checkpoint_is_usable(folder, monkeypatch, can_link):
    checkpoints, found = opened(folder), []
    checkpoints.save({"number": 0})

    def watched(operation):
        def call(*arguments, **options):
            found[-1].append(opened(folder).load()["number"])
            if operation.__name__ == "link" and not can_link:
                raise PermissionError
            return operation(*arguments, **options)

        return call

    for name in ("link", "replace", "rename", "unlink", "fsync"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    for number in (1, 2, 3):
        found.append([])
        checkpoints.save({"number": number})
    assert [set(each) for each in found] == [{0, 1}, {1, 2}, {2, 3}]


def test_a_checkpoint_of_other_data_is_not_resumed(data, folder, apart, caplog):
    fit(data, folder, digest="other", lr=0.5)
    assert fit(data, folder) == fit(data, apart())
    assert "was made from other data" in caplog.text


# The best epoch is the first or the second, by torch's build. None stands for all earlier steps.
@pytest.mark.parametrize(
    ("earlier", "later", "inherited"),
    [
        ([({"epochs": 2}, None), ({"epochs": 3}, None), ({"epochs": 5}, None)], {}, 3 * STEPS),
        ([({"epochs": 9}, 10)], {}, 10),
        ([({"epochs": 9}, 4 * STEPS + 1)], {}, 0),
        ([({"epochs": 2, "digest": "other"}, None)], {}, 0),
        ([({"patience": 1}, None)], {"patience": 1, "epochs": 9}, None),
        ([({"patience": 1}, None)], {"patience": 2}, None),
        ([({"epochs": 4}, None)], {"patience": 1}, 0),
    ],
)
def test_a_training_continues_the_furthest_that_it_would_pass_through(
    data, folder, apart, earlier, later, inherited
):
    names = (folder.with_name(f"other-{n}") for n in count())
    for chosen, steps in earlier:
        with suppress(Paused):
            done = fit(data, next(names), preemption=Allocation(steps), **chosen)
    inherited = len(done["history"]) * STEPS if inherited is None else inherited
    assert fit(data, folder, preemption=(preemption := Allocation()), **later) == fit(
        data, apart(), **later
    )
    assert preemption.reported[0] == inherited
