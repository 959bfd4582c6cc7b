import threading
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from longhaul.errors import LonghaulError
from longhaul.loader import Loader, TorchDataset, preload, tensors
from longhaul.loader.transforms import Brightness, Concatenate, Pad
from longhaul.shards import Dataset, Field, write

NODES = [[[1, 1]], [[2, 2]] * 2]
BONDS = [[[0, 0], [0, 0]], [[0, 1], [0, 0]]]


def test_every_kind_of_field_becomes_tensors(graphs):
    batch = next(iter(Loader(graphs, 2, device="cpu")))
    assert (batch["id"].tolist(), batch["name"]) == ([0, 1], ["graph 0", "graph 1"])
    assert [nodes.tolist() for nodes in batch["nodes"]] == NODES
    assert batch["bonds"].is_sparse
    assert batch["bonds"].to_dense().tolist() == BONDS
    sample = TorchDataset(graphs)[-6]
    assert (sample["id"], sample["name"], sample["nodes"].tolist()) == (1, "graph 1", NODES[1])
    assert sample["bonds"].to_dense().tolist() == BONDS[1]


def test_a_rank_with_no_sample_gets_empty_tensors(graphs):
    batch = list(Loader(graphs, 2, ranks=2, device="cpu"))[-1]
    assert [len(values) for values in batch.values()] == [0] * 4


@pytest.mark.parametrize("way", [lambda dataset: dataset, preload])
@pytest.mark.parametrize("block", [None, 2])
def test_a_rank_with_no_sample_still_gets_the_sizes_that_a_model_needs(tmp_path, way, block):
    samples = [dict.fromkeys("abc", np.ones((n, 2))) for n in (1, 2, 3)]
    dataset = way(write(tmp_path, samples, fields={"c": Field(float, (None, 2), "sparse")}))
    options = {"transforms": [Pad("a"), Concatenate("b")], "shuffle": True, "shuffle_block": block}
    _, last = Loader(dataset, 2, ranks=2, device="cpu", **options)
    assert [last[name].shape for name in "abc"] == [(0, 0, 2), (0, 2), (0, 0, 2)]


def test_ragged_fields_are_padded_or_concatenated_whatever_the_shuffle(graphs):
    steps = [Concatenate("nodes"), Pad("bonds", (7, None))]
    for batch in Loader(graphs, 2, shuffle=True, shuffle_block=3, transforms=steps, device="cpu"):
        sizes = batch["id"] + 1
        assert batch["nodes"][:, 0].tolist() == sizes[batch["nodes_owner"]].tolist()
        assert batch["bonds"].shape == (len(sizes), 7, sizes.max())
        assert batch["bonds"].sum((1, 2)).tolist() == batch["id"].tolist()
        assert batch["bonds_mask"].sum((1, 2)).tolist() == (sizes**2).tolist()


@pytest.mark.parametrize("start_method", [None, "fork", "spawn"])
def test_torchs_own_loader_gives_our_batches_in_every_epoch(start_method):
    images = preload([{"image": np.full((2, 2), n)} for n in range(20)])
    dataset = TorchDataset(images, transforms=[Brightness()], seed=3)
    options = {"num_workers": 1, "persistent_workers": True} if start_method else {}
    theirs = DataLoader(dataset, 6, multiprocessing_context=start_method, **options)
    ours = Loader(images, 6, transforms=[Brightness()], seed=3, device="cpu")
    for epoch in range(2):
        dataset.set_epoch(epoch)
        torch.testing.assert_close(list(theirs), list(ours), rtol=0, atol=0)


def test_what_has_no_row_for_each_sample_is_not_cut_into_samples(graphs):
    for transform in (Concatenate("nodes"), lambda batch, _: {"all": batch["nodes"].values}):
        with pytest.raises(LonghaulError, match="without one row per sample"):
            TorchDataset(graphs, transforms=[transform])[1]


def test_arrays_that_torch_cannot_view_are_copied_or_refused():
    def awkward(batch, draws):
        return {
            "flipped": batch[::-1],
            "swapped": batch.astype(">i2"),
            "half": torch.ones(1).half(),
        }

    (batch,) = Loader([1, 2], 2, transforms=[awkward], device="cpu")
    assert [values.tolist() for values in batch.values()] == [[2, 1], [1, 2], [1]]
    with pytest.raises(LonghaulError, match="Torch has no type"):
        list(Loader(np.ones(2, np.longdouble), 2, device="cpu"))


def test_a_device_that_is_not_there_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for device, message in (("cuda", "finds no GPU"), ("gpu", "Use 'cpu', 'cuda'")):
        with pytest.raises(LonghaulError, match=message):
            Loader([1], 1, device=device)


class FakeCuda:
    """It stands in for CUDA's calls, and so checks their order and threads, but no real copy."""

    def __init__(self, patch):
        self.calls, self.sent = [], threading.Semaphore(0)
        for name, value in {
            "is_available": lambda: True,
            "current_device": lambda: 3,
            "device": lambda _: nullcontext(),
            "stream": self.on_side_stream,
            "current_stream": lambda _: self,
        }.items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(tensors, "_side_stream", lambda _: self)
        for name in ("pin_memory", "to", "record_stream"):
            patch.setattr(torch.Tensor, name, self.noting(name))

    def noting(self, name):
        def call(tensor, *arguments, **options):
            where = [str(arguments[0]), options] if name == "to" else []
            self.note(name, int(tensor[0]), *where)
            return tensor

        return call

    def note(self, *call):
        self.calls.append((threading.current_thread() is threading.main_thread(), *call))

    @contextmanager
    def on_side_stream(self, _):
        self.note("side stream")
        yield
        self.sent.release()

    def record_event(self):
        self.note("event")
        return sum(call[1] == "event" for call in self.calls) - 1

    def wait_event(self, event):
        self.note("wait", event)


def test_for_cuda_the_next_batch_is_pinned_and_sent_while_this_one_is_used(folder, monkeypatch):
    cuda = FakeCuda(monkeypatch)
    batches = iter(Loader(Dataset(folder, "ten"), 5, fields=["id"], device="cuda"))
    assert next(batches)["id"].tolist() == [0, 1, 2, 3, 4]
    assert all(cuda.sent.acquire(timeout=30) for _ in range(2))
    assert [batch["id"].tolist() for batch in batches] == [[5, 6, 7, 8, 9]]

    def sending(first):
        copy = ("to", first, "cuda:3", {"non_blocking": True})
        return [("side stream",), ("pin_memory", first), copy, ("event",)]

    assert [call[1:] for call in cuda.calls if not call[0]] == sending(0) + sending(5)
    consumer = [call[1:] for call in cuda.calls if call[0]]
    assert consumer == [("wait", 0), ("record_stream", 0), ("wait", 1), ("record_stream", 5)]


def molecules(folder, edges="edge_index", nodes="x"):
    """Rings of 3, 200 and 100 atoms, each of which knows its ring."""
    rings = [np.stack([np.arange(n), np.roll(np.arange(n), 1)]).astype("u1") for n in (3, 200, 100)]
    samples = [{nodes: np.full((r.shape[1], 1), n), edges: r} for n, r in enumerate(rings)]
    return write(folder, samples, progress=False)


@pytest.mark.parametrize("order", [1, -1])
def test_joined_graphs_keep_their_edges_within_each(tmp_path, order):
    steps = [Concatenate("x"), Concatenate("edge_index", 1)][::order]
    (batch,) = Loader(molecules(tmp_path), 3, shuffle=True, transforms=steps)
    assert sorted(batch["edge_index"][0]) == list(range(303))
    assert (batch["x_owner"][batch["edge_index"]] == batch["edge_index_owner"]).all()


@pytest.mark.parametrize("name", ["edge_list", "edges_src", "connectivity", "idx_i", "e"])
def test_edges_under_another_name_are_not_joined_in_silence(tmp_path, name):
    with pytest.raises(LonghaulError, match="may number the nodes"):
        list(Loader(molecules(tmp_path, name), 3, transforms=[Concatenate(name, 1)]))


def test_integers_that_may_be_edges_must_name_their_nodes(tmp_path):
    dataset = molecules(tmp_path, "bonds", "atoms")

    def largest(**options):
        (batch,) = Loader(dataset, 3, transforms=[Concatenate("bonds", 1, **options)])
        return batch["bonds"].max()

    assert (largest(nodes="atoms"), largest(nodes=False)) == (302, 199)
    with pytest.raises(LonghaulError, match="may number the nodes of a graph"):
        largest()
    with pytest.raises(LonghaulError, match="holds 2 in a sample whose 'bonds' has 2 rows"):
        largest(nodes="bonds")
