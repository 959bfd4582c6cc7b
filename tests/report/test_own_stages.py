"""The report on users' own stages, which really run."""

import hashlib
import re
import shutil

import pytest

from tests.server import Server
from tests.stages.bench import Bench, stage
from tests.stages.test_git import commit
from tests.studies import events, timings

FIT = 'echo "{\\"score\\": {params.x}, \\"samples\\": 7}" > metrics.json; sh {code}/curve.sh'


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Bench(tmp_path)


def report(bench):
    """The page; `bench.ran` has what was run for it."""
    plan, bench.ran = bench.plan(), []
    bench._run(plan, plan.report())
    return (bench.folder / "results" / "report.html").read_text()


def test_experiments_with_no_model_show_their_scores_conditions_and_code(bench):
    script = "printf 'epoch,loss\\n1,2\\n2,1\\n' > history.csv"
    (bench.folder / "curve.sh").write_text(script)
    head = commit(bench.folder / "repo", "1")
    own = {"code": "curve.sh", "git": "repo", "env": {"API_TOKEN": "Zq1"}}
    own["success"] = [{"metric": "score", "min": 0}]
    bench.config["experiments"] = {
        name: {"run": [stage("fit", FIT, params={"x": x}, **own)]}
        for name, x in (("a", 0.25), ("b", 0.5))
    }
    page = report(bench)
    table = page[page.index("<thead>") : page.index("</table>")].replace("<wbr>", "")
    headings = re.findall(r'scope="col"[^>]*>([^<]*)', table)
    assert headings == ["Experiment", "run.fit.params.x", "score", "time"]
    assert re.findall(r'data-order="(0\.25|0\.5)"', table)[::2] == ["0.25", "0.5"]
    code = hashlib.sha256(script.encode()).hexdigest()
    shown = ("score is 0.25", "run fit: loss", "file:…/repo", f"</span> {head}", f"</span> {code}")
    assert [text for text in shown if text not in page] == []
    assert ("Zq1" in page, str(bench.folder) in page) == (False, False)
    rows = timings(bench.folder / "results")
    assert [stage for stage, _ in rows] == ["download", "run", "success", "run", "success"]
    assert (rows["run", "a.fit"]["amount"], rows["download", "a.fit.git"]["experiments"]) == (
        "7",
        "a b",
    )
    assert [e["key"] for e in events(bench.folder / "results", "b")].count("stage_stop") == 3


def test_a_datasets_purged_stages_are_not_made_again_for_the_report(bench):
    with Server() as server:
        files = {"f": {"url": server.serve("f.txt", b"three small words")}}
        stages = [stage("copy", "cp {files.f} f"), stage("count", "wc -w {files.f} > n")]
        bench.config["datasets"] = {"d": {"files": files, "run": stages}}
        bench.stages(stage("use", "cp {stages.copy}/f ."), dataset="d")
        report(bench)
    assert sorted(bench.ran) == ["download d.f", "run d.copy", "run d.count", "run e.use"]
    for folder in (bench.store / "download", *bench.store.glob("run/d.*")):
        shutil.rmtree(folder)
    (bench.folder / "results" / "report.html").unlink()
    assert ("purged since" in report(bench), bench.ran) == (True, [])
    assert timings(bench.folder / "results")["run", "d.count"]["allocations"] == "1"

    # With no record left, the project's note still has the checksum of an unpinned file.
    (bench.folder / "results" / ".report.json").unlink()
    stages.pop()
    assert hashlib.sha256(b"three small words").hexdigest() in report(bench)
    assert bench.ran == []
