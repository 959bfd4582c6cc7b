"""What the report says, of stores that are written by hand."""

import io
import json
import math
import re
import shutil
from itertools import combinations

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from longhaul.errors import LonghaulError
from longhaul.report import charts, graph, study, wording
from longhaul.report.comparison import (
    Compared,
    differing_settings,
    main_metrics,
    named_settings,
)
from longhaul.report.figure import scale_bar_m
from longhaul.report.lineage import Entry
from longhaul.report.outline import Planned
from longhaul.report.pairs import keep_pairs
from tests.studies import (
    EPOCH_S,
    Written,
    agreeing_below,
    attempt,
    events,
    history,
    picture,
    timings,
)


@pytest.fixture
def written(tmp_path):
    return Written(tmp_path)


def test_a_training_over_several_allocations_is_timed_and_marked_by_all(written):
    rows = [
        attempt(0, 60, 0, 15, "time"),
        attempt(100, 103, 15, 15, "SIGTERM"),
        attempt(200, 227, 15, 30, "killed"),
        attempt(300, 310, 30, 40),
    ]
    written.training("a", written.task("shard", "d"), [4, 3, 2, 1], {}, allocations=rows)
    page, row = written.report(), timings(written.results)["train", "a"]
    names = ("allocations", "seconds", "elapsed_s", "amount", "unit", "per_second", "startup_s")
    assert [row[name] for name in names] == ["4", "100.0", "310.0", "400", "samples", "4.0", "2.0"]
    marks = re.findall(r'class="mark" d="M([\d.]+) [^>]*><text[^>]*>(\d+)<', page)
    epochs = {n: 4 * (float(x) - charts.LEFT) / (charts.RIGHT - charts.LEFT) for x, n in marks}
    assert epochs == {"3": 1.5, "4": 3}
    assert "≥ 27.0 s" in page


def test_a_training_that_carried_another_on_is_credited_with_its_own_epochs(written):
    times = [{"training": EPOCH_S + n, "end": EPOCH_S + n + 1} for n in (-9, -8, -7, 1)]
    run = {"allocations": [attempt(0, 5, 30, 40)], "continued_from": "a-0", "epoch_times": times}
    written.training("a", written.task("shard", "d"), [4, 3, 2, 1], {}, **run)
    assert "carried on from a-0" in written.report()
    assert timings(written.results)["train", "a"]["amount"] == "100"
    keys = [event["key"] for event in events(written.results, "a")]
    assert [key for key in keys if key.startswith(("run", "epoch", "init"))] == [
        "run_start",
        *["epoch_start", "epoch_stop"] * 4,
        "run_stop",
    ]


@pytest.mark.parametrize("reached", [2, None])
def test_a_run_with_a_target_stops_when_it_is_reached_or_is_aborted(written, reached):
    times = [{"training": EPOCH_S + n, "end": EPOCH_S + n + 1} for n in (1, 2)]
    run = {"allocations": [attempt(0, 9, 0, 20)], "epoch_times": times}
    training = written.task(
        "train",
        "a",
        settings={"model": {"name": "unet"}, "train": {"monitor": "val_IoU", "target": 0.8}},
        files={"history.csv": "epoch,val_loss,val_IoU\n1,2,0.5\n2,1,0.75\n"},
        facts={"epochs_to_target": reached},
        **run | {"time_to_target_s": reached and 2.5},
    )
    written.experiment("a", [training])
    written.report()
    logged = events(written.results, "a")

    def values(key):
        return [event["value"] for event in logged if event["key"] == key]

    (stop,) = (event for event in logged if event["key"] == "run_stop")
    ending = stop["metadata"]["status"], stop["time_ms"] / 1000 - EPOCH_S
    assert ending == (("success", 3) if reached else ("aborted", 9))
    assert values("eval_accuracy") == [0.5, 0.75]
    assert values("time_to_target_s") == [2.5] * bool(reached)


def test_weights_that_were_taken_over_have_the_time_of_their_training_once(written):
    samples = written.task("shard", "d")
    written.training("a", samples, [2, 1], {})
    run = {"weights_from": written.experiments["a"].results["."][0], "allocations": [attempt(0, 1)]}
    written.training("b", samples, [2, 1], {}, **run)
    assert "16.0 s of work" in written.report()
    assert timings(written.results)["train", "b"]["seconds"] == "10.0"


def test_the_lineage_follows_what_was_read_and_not_what_is_planned(written):
    used = written.task("shard", "d", settings={"compression": "none"})
    written.training("a", used, [1], {})
    written.tasks["f" * 64] = Planned("shard", "mine", {"compression": "gzip"})
    for task in written.tasks.values():
        task.inputs.update({"samples": "f" * 64} if task.inputs else {})
    page = written.report()
    assert timings(written.results)["shard", "mine"]["key"] == used
    assert ("made as d" in page, "gzip" in page, "f" * 16 in page) == (True, False, False)


def test_an_input_that_was_made_again_keeps_its_record_or_is_said_to_differ(written):
    written.training("a", written.task("shard", "d", files={"a": "1"}), [1], {})
    written.report()
    written.task("shard", "d", files={"a": "2"}, allocations=[attempt(50, 59)])
    assert "other bytes" not in written.report()
    assert timings(written.results)["shard", "d"]["seconds"] == "2.0"
    shutil.rmtree(written.results)
    assert "made again, with other bytes, after it was used" in written.report()


def test_a_reference_dataset_leads_on_to_the_addresses_in_its_index(written):
    first = {"name": "scan", "urls": ["https://me:Zq@example.org/a"], "settings": {"md5": "abc"}}
    tasks = [first, None, {"urls": 3, "local_files": {"b.npy": "def"}}]
    fetched = written.task("download", "d", facts={"provenance": {"tasks": tasks}})
    written.training("a", fetched, [1], {})
    page = written.report()
    assert all(text in page for text in ("https://example.org/a<", " abc<", "b.npy", " def<"))
    assert "Zq" not in page


def test_no_file_of_the_report_holds_a_secret(written):
    settings = {
        "command": "curl -u me:Zq1 https://example.org/a?Zq2",
        "env": {"HF_TOKEN": "Zq3456"},
    }
    files = {
        "metrics.json": {"from": "https://Zq4@example.org", "warnings": ["password=Zq5", "Zq3456"]}
    }
    key = written.task("run", "a", {}, files, settings, facts={"secret": "Zq6"}, container=["Zq7"])
    written.experiment("a", [key], settings, settings)
    assert "curl -u [hidden] https://example.org/a?…" in written.report()
    assert not [p for p in written.results.rglob("*") if p.is_file() and b"Zq" in p.read_bytes()]


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", " =a", "\t=a"])
def test_users_text_is_no_formula_in_the_timings(written, text):
    written.experiment("a", [written.task("run", "a", host=text, device='a,"b"\r=c')])
    written.report()
    (row,) = timings(written.results).values()
    assert (row["host"], row["device"]) == (f"'{text}", 'a,"b" =c')


def test_an_experiment_without_a_training_is_one_run_in_its_log(written):
    odd = ':::MLLOG {"é"\n'
    first = written.task("run", "a.x", allocations=[attempt(0, 3)])
    metrics = {"metrics.json": {odd: 0.5, "b": math.nan, "c": "text"}}
    second = written.task("run", "a.y", {"after": first}, metrics, allocations=[attempt(4, 9)])
    written.experiment("a", [first, second])
    written.report()
    found = {event["key"]: event for event in events(written.results, "a")}
    assert found["run_stop"]["time_ms"] - found["run_start"]["time_ms"] == 9000
    assert (found["result"]["value"], found["result"]["metadata"]["metric"]) == (0.5, odd)


def test_the_resolution_is_that_of_the_held_out_region_in_metres_too(written):
    found, reference = agreeing_below(1 / 5, (300, 200), 0)
    # Where it was trained, the model is perfect.
    found[:100], held_out = reference[:100], np.indices(found.shape)[0] >= 100
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file.update({"stitched/x": found, "reference/x": reference, "stitched/held_out": held_out})
        file.attrs["pixel_size_m"] = 1e-8
    written.experiment("a", [written.task("run", "a", files={"predictions.h5": stream.getvalue()})])
    pixels, nanometres = re.search(r"down to (\S+) px \((\S+) nm\)", written.report()).groups()
    assert float(pixels) == pytest.approx(5, rel=0.05)
    assert float(nanometres) == pytest.approx(10 * float(pixels))


def test_each_of_a_models_images_is_correlated_with_its_target(written):
    (a, b), (c, d) = (agreeing_below(1 / period, (96, 96), 0) for period in (4, 8))
    pairs = {"two": (np.array([[a, c]]), np.array([[b, d]])), "wave": (a + 1j * c.T, b + 1j * d.T)}
    pairs |= {"curve": (a[:1], b[:1]), "volume": (np.array([a] * 5), np.array([b] * 5))}
    with h5py.File(stream := io.BytesIO(), "w") as file:
        keep_pairs(file, 1000, lambda row: pairs)
        assert file["compared/reference/two_1"].shape == (32, 96, 96)
    written.training(
        "a", written.task("shard", "d"), [1], {}, {"predictions.h5": stream.getvalue()}
    )
    found = dict(re.findall(r"<dt>(\w+)_resolution_px</dt><dd>([^<]*)", written.report()))
    assert sorted(found) == ["two_0", "two_1", "wave_amplitude", "wave_phase"]
    assert [float(found[name]) for name in ("two_0", "two_1")] == pytest.approx([4, 8], rel=0.1)


def test_a_file_that_cannot_be_read_costs_a_warning_and_not_the_page(written):
    files = {"metrics.json": "[1]", "history.csv": "a,b\n1,2", "predictions.h5": "?", "a.png": "?"}
    written.experiment("a", [written.task("run", "a", files=files | {"b.png": picture()})])
    page = written.report()
    assert re.findall(r'"warning">(\S+) of a is left out', page) == list(files)
    assert (page.count("<img"), str(written.folder) in page) == (1, False)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").upper().encode(),
        lambda text: ("My run\n\n" + text.replace(",", ";").replace(".", ",")).encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
    ],
)
def test_a_history_is_read_however_it_was_saved(tmp_path, saved):
    curves = []
    for name, content in (("clean", history([0.5, 0.2])), ("saved", saved(history([0.5, 0.2])))):
        each = Written(tmp_path / name)
        each.experiment("a", [each.task("run", "a", files={"history.csv": content})])
        curves.append(re.findall(r'<g class="line.*', each.report()))
    assert (len(curves[0]), curves[1]) == (2, curves[0])


def test_figures_are_reduced_to_keep_the_page_small(written, monkeypatch):
    monkeypatch.setattr(study, "FIGURE_BYTES", 200_000)
    large = Image.fromarray(np.random.default_rng(0).integers(0, 255, (600, 600), np.uint8))
    files = {"large.png": picture(large), "small.png": picture()}
    written.experiment("a", [written.task("run", "a", files=files)])
    images = re.findall(r'src="data:image/(\w+);base64,([^"]*)', written.report())
    assert [kind for kind, _ in images] == ["jpeg", "png"]
    assert len(images[0][1]) < 100_000 * 4 / 3


def test_experiments_that_are_left_out_are_named(written):
    written.left_out = ["b", "c"]
    assert "holds no experiments" not in written.report()
    written.experiment("a", [written.task("run", "a")])
    assert re.search(r'not finished: b, c\.</p>\s*<section id="experiments"', written.report())


def test_a_log_goes_with_its_experiment_and_a_newer_manifest_is_refused(written):
    for name in "ab":
        written.experiment(name, [written.task("run", name)])
    written.report()
    (written.results / "mlperf.logs" / "mine.log").touch()
    written.experiments.clear()
    assert "holds no experiments" in written.report()
    assert [path.name for path in (written.results / "mlperf.logs").iterdir()] == ["mine.log"]
    manifest = written.results / ".report.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(LonghaulError, match="Upgrade longhaul"):
        written.report()


def test_the_columns_are_what_differs_and_not_what_another_model_lacks():
    def row(model, dataset, own=(), theirs=(), **metrics):
        settings = {"model": model, "dataset": dataset, "train": {"seed": 0}} | dict(own)
        return Compared(named_settings(settings, dict(theirs)), metrics)

    rows = [
        row({"name": "a", "width": 8}, "x", mse=0.1, pixels=4, variance=1.0),
        row({"name": "b", "depth": 3}, "y", theirs={"split": {"by": "random"}}, dice=0.9, n=3),
    ]
    assert differing_settings(rows) == ["model.name", "dataset"]
    binned = {"prepare": [{"step": "bin", "factor": 2}]}
    rows += [row({"name": "a", "width": 16}, "x", binned, mse=0.2, pixels=1, variance=1.0)]
    assert differing_settings(rows)[2:] == ["model.width", "prepare", "prepare.bin.factor"]
    assert main_metrics(rows) == ["mse", "variance", "dice", "pixels"]
    assert main_metrics([Compared({}, {"test.top1": 0.5, "samples": 3})]) == ["test.top1"]


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sets(st.integers(0, 30), max_size=3)), min_size=1)
)
def test_the_graph_has_each_task_once_and_no_box_over_another(tasks):
    entries = []
    for n, (stage, earlier) in enumerate(tasks):
        inputs = {str(k): entries[k % n] for k in earlier if n}
        entries.append(Entry(str(n), Planned(stage, str(n)), None, True, inputs))
    drawn = graph.lay_out(entries)
    box_of = {entry: box for box in drawn.boxes for entry in box.entries}
    assert sum(len(box.entries) for box in drawn.boxes) == len(box_of) == len(entries)
    for a, b in combinations(drawn.boxes, 2):
        assert a.x != b.x or abs(a.y - b.y) >= graph.BOX_HEIGHT
    assert all(0 <= box.y - box.height / 2 <= drawn.height - box.height for box in drawn.boxes)

    def reached(box):
        return {box}.union(*map(reached, box.inputs))

    assert all(
        box_of[e] in reached(box_of[entry]) for entry in entries for e in entry.inputs.values()
    )


@given(st.lists(st.floats(), min_size=1, max_size=8))
def test_any_losses_are_drawn_within_the_frame(losses):
    series = charts.Series("loss", range(1, len(losses) + 1), losses, "")
    chart = charts.line_chart([series], "epoch", "loss")
    dots = chart.lines[0].dots if chart else []
    assert len(dots) == sum(abs(loss) < 1e300 for loss in losses)
    assert all(
        charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in dots
    )


def test_a_long_history_keeps_its_spike():
    losses = np.ones(100_000)
    losses[54_321] = 2
    (line,) = charts.line_chart([charts.Series("", range(100_000), losses, "")], "", "").lines
    heights = [point.split()[1] for point in line.path[1:].split("L")]
    assert (len(heights) <= charts.MAX_POINTS + 2, len(set(heights))) == (True, 2)


def test_numbers_round_into_the_next_unit():
    assert [wording.duration(s) for s in (0.123, 59.99, 3599.7)] == [
        "0.12 s",
        "1 min 00 s",
        "1 h 00 min",
    ]
    assert [wording.with_prefix(v, "m") for v in (9.999e-7, 4.2e-8)] == ["1 µm", "42 nm"]


@pytest.mark.parametrize(("width_m", "bar_m"), [(4.9e-6, 1e-6), (9e-6, 2e-6), (3e-7, 5e-8)])
def test_a_scale_bar_has_a_round_length(width_m, bar_m):
    assert scale_bar_m(width_m) == pytest.approx(bar_m)
