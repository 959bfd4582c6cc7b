"""Any reference, and any file behind it, gives its files or one error."""

from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from longhaul.errors import LonghaulError
from longhaul.usercode.finding import find
from longhaul.usercode.settings import Named
from tests.capped import refusals

PIECES = ["a", "pkg", "f", ".py", "__init__", "os", "x" * 300, "é", *"./:~* \0\n\ud800"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=7).map("".join)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code") / "project"
    (folder / "pkg").mkdir(parents=True)
    for name in ("a.py", "pkg/a.py", "pkg/__init__.py", "../outside.py"):
        (folder / name).write_text("def f(n=1): pass")
    return folder


def files_of(project, reference, **rest):
    found = find(Named(name=reference, **rest), project).files
    assert not [name for name in found if name.startswith("/") or ".." in name.split("/")]
    return sorted(found)


@settings(max_examples=200)
@given(TEXTS, st.sampled_from(["", ":f", ".py:f"]))
@example("~a\0", ".py:f")
@example("x" * 300, ":f")
@example("x" * 300, ".py:f")
def test_any_reference_gives_files_within_the_copy_or_one_error(project, start, end):
    with suppress(LonghaulError, ValidationError):
        files_of(project, start + end)


@settings(max_examples=100)
@given(TEXTS)
@example("*")
@example("../../outside")
def test_no_name_in_an_import_leads_out_of_the_copy(project, name):
    (project / "pkg" / "__init__.py").write_text(f"__all__ = [{name!r}]")
    imports = (f"import_module({each!r})" for each in (name, str(project.parent / "outside")))
    (project / "b.py").write_text("\n".join(["from pkg import *", *imports]))
    found = set(files_of(project, "b.py:f"))
    assert {"b.py", "pkg/__init__.py"} <= found <= {"a.py", "b.py", "pkg/__init__.py", "pkg/a.py"}


@settings(max_examples=100)
@given(st.binary(max_size=12))
@example(b"# coding: rot13")
@example(b"# coding: utf-16\n\0")
def test_any_bytes_are_python_or_one_error(project, content):
    (project / "c.py").write_bytes(content + b"\ndef f(): pass")
    with suppress(LonghaulError):
        assert files_of(project, "c.py:f") == ["c.py"]


def test_long_chains_that_python_takes_are_followed(tmp_path):
    for n in range(500):
        (tmp_path / f"m{n}.py").write_text(f"def f():\n    import m{n + 1}")
    (tmp_path / "a.py").write_text("import m0\ndef f(n): pass\nx = 1" + " + 1" * 1500)
    assert len(files_of(tmp_path, "a.py:f", params={"n": 10**400})) == 501


def test_code_past_the_limits_is_refused_in_little_memory_and_time(tmp_path):
    setup = f"""
        from pathlib import Path
        from longhaul.usercode.finding import find
        from longhaul.usercode.settings import Named

        def plan(text):
            Path({str(tmp_path)!r}, "a.py").write_text(text)
            find(Named(name="a.py:f"), Path({str(tmp_path)!r}))
    """
    attempts = ["plan('1,' * 10**7)", "plan('-' * 10**5 + '1')", "plan('1' + '+1' * 10**4)"]
    large, *deep = refusals(setup, *attempts, memory_mb=500, cpu_s=10)
    assert large.startswith("a.py is larger than 4 MiB")
    assert deep == ["a.py is nested too deeply for Python. Simplify it."] * 2
