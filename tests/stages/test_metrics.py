"""What conditions read and evaluate, on any input."""

import csv
import json
import os
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from longhaul.stages.commands.expression import evaluate
from longhaul.stages.commands.metrics import Unreadable, read_columns, read_metrics
from tests.capped import refusals
from tests.stages.bench import stage

NUMBERS = st.integers() | st.floats(allow_nan=False)
PIECES = [*(bytes([each]) for each in b'{}[]":,;|\t\r\n#\\ 1.e-\0\xff'), b"NaN", b"\xff\xfe", b"a"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("figures")


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1), st.sampled_from(",;\t|"))
def test_a_table_reads_back_as_it_was_written(folder, rows, separator):
    with (folder / "a.csv").open("w", newline="") as stream:
        csv.writer(stream, delimiter=separator).writerows([("epoch", 'a "loss", net'), *rows])
    epochs, losses = map(list, zip(*rows, strict=True))
    assert read_columns(folder / "a.csv") == {"epoch": epochs, 'a "loss", net': losses}


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES)).map(b"".join), st.sampled_from(["a.csv", "a.json"]))
@example(b'{"a": ' + b"9" * 5000 + b"}", "a.json")
@example(b"a\n" + b"9" * 5000, "a.csv")
def test_any_bytes_give_figures_or_a_reason(folder, content, name):
    (folder / name).write_bytes(content)
    with suppress(Unreadable):
        assert isinstance(json.loads(json.dumps(read_metrics(folder / name))), dict)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.json")
    with pytest.raises(Unreadable, match="is not a file"):
        read_metrics(tmp_path / "a.json")


def test_metrics_past_the_limits_are_refused_in_little_memory_and_time(tmp_path):
    setup = f"""
        from pathlib import Path
        from longhaul.errors import LonghaulError
        from longhaul.stages.commands.metrics import Unreadable, read_metrics

        def read(name, text, size=None):
            with Path({str(tmp_path)!r}, name).open("w") as stream:
                stream.write(text)
                stream.truncate(size)
            try:
                read_metrics(Path(stream.name))
            except Unreadable as error:
                raise LonghaulError(str(error))
    """
    attempts = {
        "read('a.json', '', 2**32)": "32 MiB",
        "read('a.csv', '', 2**32)": "32 MiB",
        "read('a.csv', '1\\n' * 10**7)": "5,000,000 values",
        "read('a.csv', 'a,' * 30_000 + 'a' + '\\n1,1' * 30_000)": "5,000,000 values",
        "read('a.json', '[' + '[],' * 10**7)": "5,000,000 values",
        "read('a.json', '[' * 10**6)": "32 levels",
        """read('a.json', '{"a":' * 33 + '1' + '}' * 33)""": "32 levels",
        """read('a.json', '{"%s": [%s{}]}' % ('a' * 10**6, '{"b": 1},' * 10**4))""": "dotted names",
    }
    messages = refusals(setup, *attempts, memory_mb=500, cpu_s=10)
    assert all(words in m for words, m in zip(attempts.values(), messages, strict=True)), messages


def test_a_condition_on_figures_past_a_limit_fails_by_name(bench):
    deep = '{"a":' * 500 + "1" + "}" * 500
    conditions = [{"metric": "a", "min": 0}]
    bench.stages(
        stage("a", "echo {params.x} > metrics.json", params={"x": deep}, success=conditions)
    )
    assert "fails: metrics.json has more than 32 levels. Keep a summary" in bench.error()


NAMES = {"a": 2, "b": -0.5, "none": None, "nan": float("nan"), "words": ["x"]}


def compound(inner):
    forms = ["(%s < %s)", "(%s == %s != 1)", "(%s and %s)", "(%s or not %s)", "(-%s / %s)"]
    forms += ["(%s in [%s])", "all(x > %s for x in [%s])", "((y := %s) is not %s)"]
    return st.builds(lambda form, *parts: form % parts, st.sampled_from(forms), inner, inner)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@settings(max_examples=200)
@given(st.recursive(st.sampled_from([*NAMES, "0", "True"]), compound, max_leaves=6))
@example("a ** 50_000 > b")
def test_an_expression_holds_just_if_python_says_true(text):
    try:
        is_true = eval(text, dict(NAMES)) is True
    except Exception:
        is_true = False
    assert evaluate(text, NAMES)[0] == is_true


@pytest.mark.parametrize("text", ["-" * 9000 + "a", "a" + "+a" * 4000, "a\0", "(yield)", "a <"])
def test_an_expression_that_python_cannot_take_fails_with_the_reason(text):
    holds, seen = evaluate(text, NAMES)
    assert (holds, seen.startswith("it raised")) == (False, True)


def test_a_metric_cannot_replace_pythons_own_names():
    assert evaluate("len(words) == 1", NAMES | {"__builtins__": {}, "__note__": 1})[0]
