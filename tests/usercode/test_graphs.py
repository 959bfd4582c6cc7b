"""A user's model on graphs: batching, outputs for each node, their scores, and resuming."""

import copy
import json
import shutil

import h5py
import numpy as np
import pytest
import torch

from longhaul.errors import LonghaulError
from longhaul.preemption import Paused
from longhaul.shards import write
from longhaul.trained import load_model
from tests.preemptions import StopAt

GRAPHS = """
import numpy as np

def graphs(edges="edge_index", stray=0, first=0):
    found = []
    for number in range(first, first + 24):
        rng = np.random.default_rng(number)
        # The first test graph has one node and no edge.
        nodes = number % 5 + 1
        x, pairs = rng.normal(size=(nodes, 2)), rng.integers(nodes, size=(2, 2 * (nodes - 1)))
        pairs = (pairs + stray).astype("uint8")
        found.append({
            "x": x, edges: pairs if edges == "edge_index" else pairs.T, "force": x[:, ::-1] * 2,
            "kind": (x[:, 0] > 0).astype(int), "energy": x.sum(),
        })
    return found
"""
NET = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, x, edges, owner, ptr):
        senders, receivers = edges
        assert (owner[senders] == owner[receivers]).all()
        heard = torch.zeros_like(x).index_add(0, receivers, x[senders])
        force = self.layer(torch.cat([x, heard], 1))
        energy = x.new_zeros(len(ptr) - 1).index_add(0, owner, force.sum(1))
        lengths = (x[senders] - x[receivers]).norm(dim=1)
        return {"force": force, "energy": energy, "lengths": lengths}
"""
OVER = {
    "datasets.d.python": {
        "name": "data.py:graphs",
        "ragged": {"x": 0, "edge_index": 1, "force": 0, "kind": 0},
    },
    "experiments.e.model.input": ["x", "edge_index", "x_owner", "x_ptr"],
    "experiments.e.model.target": ["force", "energy"],
    "experiments.e.train.micro_batch_size": 3,
    "experiments.e.infer.batch_size": 3,
}
BONDS = {
    "datasets.d.python": {
        "name": "data.py:graphs",
        "params": {"edges": "bonds"},
        "ragged": {"x": 0, "bonds": 0, "force": 0, "kind": 0},
    },
    "experiments.e.model.input": ["x", "bonds", "x_owner", "x_ptr"],
}


@pytest.fixture
def graphs(study):
    study.write({"data.py": GRAPHS, "model.py": NET})
    return study


def stored(study):
    with h5py.File(study.result("predictions.h5")) as file:
        arrays = {name: file[name][:] for name in ("force", "energy", "lengths")}
        return arrays, {name: each[:] for name, each in file["ptr"].items()}


def scores(study):
    return json.loads(study.result("metrics.json").read_text())


def test_batched_graphs_are_predicted_as_each_alone_and_scored_over_all_nodes(graphs):
    graphs.write({"mine.py": "def worst(out, force, _): return (out['force'] - force).abs().max()"})
    over = OVER | {"experiments.e.train.metrics": {"worst": "mine.py:worst"}}
    graphs.run("infer", "e", over)
    (arrays, ptr), test = stored(graphs), graphs.samples("e", over)["test"]
    assert ptr["force"].tolist() == [0, 1, 3, 6, 10]
    assert (ptr["lengths"].tolist(), ptr.keys()) == ([0, 0, 2, 6, 12], {"force", "lengths"})
    network = load_model(graphs.result("model.pt"), code="model.py:Net").network()
    for row in range(len(test)):
        x, edges = (
            torch.tensor(test[row]["x"]).float(),
            torch.tensor(test[row]["edge_index"]).long(),
        )
        alone = network(x, edges, torch.zeros(len(x), dtype=torch.long), [0, len(x)])
        for name, values in alone.items():
            rows = slice(*ptr[name][row : row + 2]) if name in ptr else slice(row, row + 1)
            np.testing.assert_allclose(arrays[name][rows], values.detach(), atol=1e-6)
    force, energy = test["force"].concatenated()[0], test["energy"]
    errors = [
        np.square(arrays["force"] - force).mean(),
        np.square(arrays["energy"] - energy).mean(),
    ]
    expected = {
        "force_mse": errors[0],
        "energy_mse": errors[1],
        "loss": sum(errors),
        "force_correlation": np.mean(
            [np.corrcoef(arrays["force"][:, n], force[:, n])[0, 1] for n in (0, 1)]
        ),
        "worst": np.abs(arrays["force"] - force).max(),
    }
    assert {name: scores(graphs)[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert graphs.result("reconstruction.png").stat().st_size


def test_stops_and_preloading_change_no_bit(graphs, tmp_path, monkeypatch):
    graphs.run("infer", "e", OVER)
    names = ("last.pt", "predictions.h5", "metrics.json")
    unbroken = [graphs.result(name).read_bytes() for name in names]
    for folder in (graphs.store / "train", graphs.store / "infer", graphs.folder / "results"):
        shutil.rmtree(folder)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    over = OVER | {"experiments.e.train.preload": True}
    over |= {"experiments.e.train.checkpoint_every_s": 0}
    # The stops fall in training, and between the two batches of inference.
    for target, nth in (("train", 8), ("infer", 2)):
        with pytest.raises(Paused):
            graphs.run(target, "e", over, preemption=StopAt(nth))
        graphs.run(target, "e", over)
    assert [graphs.result(name).read_bytes() for name in names] == unbroken


def test_nodes_are_classified_with_edges_under_another_name(graphs):
    graphs.write({"model.py": NET.replace("= edges\n", "= edges.T\n")})
    over = (
        OVER
        | BONDS
        | {"experiments.e.model.target": "kind", "experiments.e.model.loss": "cross_entropy"}
    )
    with pytest.raises(LonghaulError, match=r"bonds may hold node indices.*\{bonds: NAME\}"):
        graphs.run("infer", "e", over)
    over["experiments.e.model.node_indices"] = {"bonds": "x"}
    graphs.run("infer", "e", over)
    found, truth = stored(graphs)[0]["force"].argmax(1), graphs.samples("e", over)["test"]["kind"]
    assert scores(graphs)["accuracy"] == pytest.approx((found == truth.values).mean())


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"datasets.d.python.params.stray": 1}, r"'edge_index' holds \d in a sample whose 'x' has"),
        ({"experiments.e.model.input": ["x", "energy_owner"]}, "energy is not ragged"),
        ({"experiments.e.model.target": "edge_index"}, "on more than its first axis"),
        ({"experiments.e.model.node_indices": {"energy": "x"}}, "energy, which is no ragged field"),
        ({"experiments.e.model.node_indices": {"edge_index": "y"}}, "names y, which is no field"),
        ({"experiments.e.model.node_indices": {"force": "x"}}, "not integers"),
    ],
)
def test_graphs_that_cannot_be_batched_get_a_clear_error(graphs, over, message):
    with pytest.raises(LonghaulError, match=message):
        graphs.run("train", "e", copy.deepcopy(OVER) | over)


STEP = """
def step(model, batch):
    x = batch["x"].requires_grad_()
    energy = model(x, batch["edge_index"], batch["x_owner"], batch["x_ptr"])["energy"]
    (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
    return (slope + batch["force"]).square().mean()
"""


def test_a_step_fits_forces_on_two_datasets_and_infers_on_graphs_of_one_size(graphs):
    graphs.write({"model.py": NET + STEP})
    alike = {"x": np.ones((3, 4, 2)), "edge_index": np.zeros((3, 2, 5), int)}
    write(graphs.folder / "alike", alike, progress=False)
    second = {"python": OVER["datasets.d.python"] | {"params": {"first": 24}}}
    over = OVER | {
        "datasets.second": second | {"split": {"by": "kfold"}},
        "datasets.alike": {"files": {"f": {"path": "alike"}}, "from_shards": "f"},
        "experiments.e.dataset": ["d", "second"],
        "experiments.e.model.step": "model.py:step",
        "experiments.e.infer.datasets": ["alike"],
    }
    graphs.run("infer", "e", over)
    assert scores(graphs)["loss"] > 0
    with h5py.File(graphs.result("alike/predictions.h5")) as file:
        assert (file["ptr/force"][:].tolist(), file["energy"].shape) == ([0, 4, 8, 12], (3,))
