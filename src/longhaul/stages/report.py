"""Put every experiment's results on one page."""

from longhaul import durable
from longhaul.report.page import Section, render
from longhaul.schema import flattened
from longhaul.stages.job import Job, Outcome


def run(job: Job) -> Outcome:
    # An inference's role is infer/<experiment>/<place>, and its training's is train/<experiment>.
    roles = sorted(role for role in job.inputs if role.startswith("infer/"))
    path = job.folder.path / "report.html"
    with durable.replacing(path, job.guard) as aside:
        aside.write_text(render([_section(job, role) for role in roles]), encoding="utf-8")
    return Outcome({path: None})


def _section(job: Job, role: str) -> Section:
    _, experiment, place = role.split("/")
    inference, training = job.task(role), job.task(f"train/{experiment}").receipt
    title = experiment if place == "." else f"{experiment} on {place}"
    values = flattened(training.settings) | training.facts
    return Section(title, inference.path, values, inference.receipt.key)
