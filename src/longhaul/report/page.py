"""One self-contained page with every experiment's results."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from longhaul.schema import flattened


@dataclass(frozen=True)
class Section:
    title: str
    folder: Path  # of an infer task
    training: dict[str, Any]  # the train task's settings and facts, by dotted name
    key: str

    @property
    def metrics(self) -> dict[str, Any]:
        return flattened(json.loads((self.folder / "metrics.json").read_bytes()))

    @property
    def figure_base64(self) -> str:
        return base64.b64encode((self.folder / "reconstruction.png").read_bytes()).decode()


def render(sections: Sequence[Section]) -> str:
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page: jinja2.Template = jinja2.Template(template, autoescape=True, trim_blocks=True)
    return page.render(sections=sections)
