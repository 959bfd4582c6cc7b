import os

import pytest

from tests.browser import browser, find_chromium
from tests.studies import Written, picture

MARKUP = "\"'></title></svg></script><img src=x onerror=console.log(1)><b id=mine>{{ 7 * 7 }}"
DRAWING = (
    '<svg xmlns="http://www.w3.org/2000/svg" width="40" height="40">'
    '<script>console.log(1)</script><image href="mine.png"/><circle r="30"/></svg>'
)
SCORES = {"a": 10.0, "b": 9e-3, "c": None, "d": -2.5, "e": 1e-10, "f": 9.0, "g": 100.0}
NAMES = "[...document.querySelectorAll('#experiments tbody th a')].map(a => a.text).join('')"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no chromium: see .ci/run")
    with browser(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    written = Written(tmp_path_factory.mktemp("study"))
    url, odd = f"https://example.org/{'long' * 50}", {MARKUP: MARKUP}
    scan = written.task("download", "scan", {}, {"content": "x"}, odd, [url, MARKUP], host=MARKUP)
    for n, (name, score) in enumerate(SCORES.items()):
        metrics = {"score": score, MARKUP: 0.5, "text": MARKUP, "warnings": [MARKUP]}
        files = {MARKUP.replace("/", "") + ".png": picture(), "drawing.svg": DRAWING}
        written.training(name, scan, [3, 2 + n], metrics, files, lr=MARKUP * n)
    written.report()
    return written.results / "report.html"


def tab_to(tab, text):
    for _ in range(60):
        tab.press("Tab")
        if tab.value("document.activeElement.textContent") == text:
            return
    pytest.fail(f"the keyboard does not reach {text}")


def test_the_keyboard_sorts_the_table_and_opens_a_result(tab, page):
    tab.resize(1280, 800)
    tab.open(page)
    assert tab.value(NAMES) == "abcdefg"
    tab_to(tab, "score")
    for order, names in (("ascending", "debfagc"), ("descending", "gafbedc")):
        tab.press("Enter")
        assert tab.value(NAMES) == names
        assert tab.value("document.activeElement.parentElement.ariaSort") == order
    tab_to(tab, "g")
    assert not tab.value("document.getElementById('result-g').open")
    tab.press("Enter")
    tab.value("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    assert tab.value("document.activeElement.closest('details[open]').id") == "result-g"
    assert (tab.requests, tab.complaints) == ([page.as_uri()], [])


def test_it_fits_a_phone_fetches_nothing_and_shows_users_text_as_text(tab, page):
    tab.resize(360, 700)
    tab.open(page)
    tab.value("document.querySelectorAll('details').forEach(each => each.open = true)")
    shown = (
        "[...document.images].map(i => (i.loading = 'eager', i.decode().then(() => i.width > 0)))"
    )
    assert tab.value(f"Promise.all({shown})") == [True] * 2 * len(SCORES)
    assert tab.value("document.documentElement.scrollWidth") <= 360
    assert tab.value("document.querySelectorAll('#mine, [onerror], script').length") == 1
    assert tab.value("document.querySelector('.warning').textContent") == MARKUP
    lost = "a => !document.getElementById(a.getAttribute('href').slice(1))"
    assert tab.value(f"[...document.querySelectorAll('a:not([download])')].filter({lost})") == []
    assert (tab.requests, tab.complaints) == ([page.as_uri()], [])
