"""Whatever a stage has left, the report is written, and users' text stays text in it."""

import csv
import json
import re
import shutil
from html.parser import HTMLParser

import h5py
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from longhaul.report.timings import spreadsheet_text
from tests.capped import refusals
from tests.studies import Written, events, noise, picture

MARKUP = "\"'><script>x</script></title></style><img src=x onerror=x><!--{{ 7 }}&lt;"
EDGES = [1.7976931348623157e308, 5e-324, 10**400, -1, float("nan"), float("inf"), None, "\ud800"]
KEYS = st.sampled_from(["samples", "pixel_size_m", "warnings", "format", "step", "a_token", ""])
VALUES = st.recursive(
    st.sampled_from(EDGES) | st.floats(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        # A long cell also has its text as a title.
        self.tags.append((tag, [name for name, _ in attributes if name != "title"]))

    def handle_data(self, data):
        self.text += data


def page_with(folder, text):
    written = Written(folder)
    for name in "ab":
        settings = {"command": [text], "params": {text: text + name}, "model": {"name": text}}
        files = {
            "metrics.json": {text: 0.5, "note": text, "warnings": [text]},
            "history.csv": 'epoch,"loss{}"\n1,2\n'.format(text.replace('"', '""')),
            f"{text.replace('/', '')}.png": picture(),
        }
        facts = {"url": text, "conditions": [{"condition": text, "seen": text}]}
        source = written.task("download", name, urls=[f"https://example.org/{text}"], facts=facts)
        key = written.task("run", name, {"in": source}, files, settings, device=text, host=text)
        written.tasks[key].checks.append(written.task("success", name, facts=facts))
        written.tasks[key].code[text] = text
        written.experiment(name, [key], settings)
    return Parsed(written.report())


def test_markup_in_users_text_adds_nothing_to_the_page(tmp_path):
    plain, marked = page_with(tmp_path / "plain", "words"), page_with(tmp_path / "marked", MARKUP)
    assert marked.tags == plain.tags
    assert marked.text.count(MARKUP) >= 20


@settings(max_examples=200)
@given(st.text("=+-@＝;,\"' \t\r\na1", max_size=8))
def test_no_cell_is_a_formula_whichever_separator_a_spreadsheet_takes(text):
    written = spreadsheet_text(text)
    cells = [written, *written.split(";"), *next(csv.reader([written], delimiter=";"), [])]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@＝"))]
    assert written.replace("'", "") == " ".join(text.splitlines()).replace("'", "")


@settings(max_examples=8)
@given(st.dictionaries(KEYS, VALUES), st.lists(st.tuples(st.floats(), st.floats()), max_size=3))
@example({"samples": 10**400, "pixel_size_m": EDGES[0], "\ud800": 1}, [(5e-324, 5e-324)])
def test_any_metrics_and_history_give_a_page(tmp_path_factory, metrics, rows):
    written = Written(tmp_path_factory.mktemp("any"))
    history = "epoch,loss\n" + "".join(f"{epoch},{loss}\n" for epoch, loss in rows)
    files = {"metrics.json": metrics | {"score": 0.5}, "history.csv": history}
    written.experiment("a", [written.task("run", "a", files=files)])
    assert "<dt>score</dt><dd>0.5000</dd>" in written.report()
    assert 0.5 in [event["value"] for event in events(written.results, "a")]


@pytest.mark.parametrize("size_m", [float("nan"), float("inf"), -1.0])
def test_a_pixel_size_that_is_none_leaves_the_resolution_in_pixels(tmp_path, size_m):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["stitched/phase"] = file["reference/phase"] = noise(0, (32, 32))
        file.attrs["pixel_size_m"] = size_m
    written, files = Written(tmp_path), {"predictions.h5": (tmp_path / "a.h5").read_bytes()}
    written.experiment("a", [written.task("run", "a", files=files)])
    assert "down to 2 px, the pixels" in written.report()


def test_results_past_the_limits_cost_a_warning_and_little_memory_and_time(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for group in ("stitched", "reference"):
            file.create_dataset(f"{group}/phase", (10**5, 10**5), "f4", chunks=(64, 64))
    files = {
        "metrics.json": "[" * 10**6,
        "history.csv": "epoch" + ",a" * 30_000 + "\n1" * 30_000,
        "predictions.h5": (tmp_path / "a.h5").read_bytes(),
        "a.png": picture(Image.new("1", (9000, 9000))),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    setup = f"""
        from pathlib import Path
        from types import SimpleNamespace
        from longhaul.errors import LonghaulError
        from longhaul.report.findings import read_findings
        from longhaul.report.privacy import Censor

        def read(name):
            outputs = {{name: Path({str(tmp_path)!r}, name)}}
            for warning in read_findings(SimpleNamespace(name="a"), outputs, 1, Censor()).warnings:
                raise LonghaulError(warning)

        # Each of these once took time by the square of its length.
        Censor()(['-u "' + ":" * 10**5, "-u" + "=" * 10**5])
    """
    messages = refusals(setup, *(f"read({name!r})" for name in files), memory_mb=800, cpu_s=15)
    limits = [re.search(r"is left out: it has .*more than ([\d,]+ \w+)", m)[1] for m in messages]
    assert limits == ["32 levels", "5,000,000 values", *["67,108,864 pixels"] * 2]


def test_a_manifest_from_elsewhere_has_nothing_removed_but_event_logs(tmp_path):
    written = Written(tmp_path / "project")
    written.report()
    names = ["mine.txt", "../mine.log", "mlperf.logs/../../mine.log", str(tmp_path / "mine.log")]
    (written.results / "mlperf.logs").mkdir()
    manifest = written.results / ".report.json"
    for name in names:
        shutil.copy(manifest, written.results / name)
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()) | {"files": dict.fromkeys(names, 1)})
    )
    written.report()
    assert all((written.results / name).exists() for name in names)
