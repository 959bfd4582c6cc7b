import json

import pytest

from longhaul.report.figure import scale_bar_m
from longhaul.report.page import Section, render


def test_users_text_stays_text_on_the_page(tmp_path):
    (tmp_path / "metrics.json").write_text(json.dumps({"warnings": ["<script>"], "pixels": 4}))
    (tmp_path / "reconstruction.png").write_bytes(b"png")
    page = render([Section("<b>", tmp_path, {"model.name": "<i>"}, "key")])
    assert all(f"&lt;{tag}&gt;" in page and f"<{tag}>" not in page for tag in ("script", "b", "i"))


@pytest.mark.parametrize(("width_m", "bar_m"), [(4.9e-6, 1e-6), (9e-6, 2e-6), (3e-7, 5e-8)])
def test_a_scale_bar_has_a_round_length(width_m, bar_m):
    assert scale_bar_m(width_m) == pytest.approx(bar_m)
