"""A config as people save it gives the clean file's values, or a message with its line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.config.reading import read_values
from longhaul.errors import LonghaulError

CLEAN = "# café\nstore: here\nexperiments:\n  star:\n    train:\n      epochs: 3\n      lr: 0.5\n"
VALUES = {"store": "here", "experiments": {"star": {"train": {"epochs": 3, "lr": 0.5}}}}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("reading") / "c.yaml"

    def read(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_values(path)

    return read


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "two boms": "\ufeff" + CLEAN.replace("experiments", "\ufeffexperiments"),
    "utf-16": CLEAN.encode("utf-16"),
    "big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "a windows comment": CLEAN.encode("cp1252"),
    "zero-width space": CLEAN.replace("lr", "l\u200br"),
    "ctrl-z": f"{CLEAN}\x1a",
    "fence": f"\n```yaml\n{CLEAN}```\n",
    "document marks": f"---\n{CLEAN}---\n",
    "tabs between": CLEAN.replace(": ", ":\t").replace("\n", "\t\n\t\n"),
    "tab before a comment": CLEAN.replace("3", "3\t\t# few"),
    "indented": "".join(f"  {line}\n\n" for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("form", SAVED)
def test_it_reads_as_the_clean_file(read, form):
    assert read(SAVED[form]) == VALUES


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("# café", "My study", "line 1 is no `key: value`"),
        ("epochs: 3", "epochs = 3", "line 6 is no `key: value`"),
        ("epochs: 3", "epochs:3", "line 6 is no `key: value`"),
        ("lr: 0.5", "lr 0.5", "line 7 is no `key: value`"),
        ("      lr", "\tlr", "line 7: .* not tabs"),
        ("      lr", "       lr", "line 7: .* line up the keys"),
        ("here", "“here”", "line 2 has curly quotes"),
        ("here", "here\xa0", "line 2 has a no-break space"),
        ("here", '"here', "line 2: .* close each quote"),
        ("here", r'"C:\data"', "line 2: .* single quotes"),
        ("here", "[here", "line 2: .* close each bracket"),
        ("here", "{{here}}", "line 2 has brackets where a key belongs"),
        ("here", "&a [*a]", "line 2 has a group that holds itself"),
        ("here", "! grep error log", "line 2 has a ! that YAML takes for a tag"),
        ("here", "!!set {a}", "line 2 has a ! that YAML takes for a tag"),
        ("0.5", "0x_", "line 7 has a number that cannot be read"),
        ("0.5", "!!int ''", "line 7 has a number that cannot be read"),
        ("lr", "l\xadr", "line 7 has an invisible character"),
        ("0.5", "−0.5", "line 7 has a long dash"),
        ("0.5", "[0,001]", "line 7 has 0,001, which could be one number or two"),
        ("0.5", "[1,5, 2,5]", "line 7 has 1,5, which"),
        ("0.5", "{a: 0,5}", "line 7 has 0,5, which"),
        ("experiments", "---\nexperiments", "line 4 starts a second document"),
    ],
)
def test_what_is_unclear_is_named_by_its_line(read, old, new, message):
    with pytest.raises(LonghaulError, match=rf"c\.yaml, {message}"):
        read(CLEAN.replace(old, new))


def test_a_value_in_another_encoding_is_not_guessed_at(read):
    with pytest.raises(LonghaulError, match="line 2 is not UTF-8"):
        read(CLEAN.replace("here", "café").encode("cp1252"))


def test_what_is_meant_is_kept(read):
    text = "a: [64,64]\nb: '“q”'\nc: |\n  x:\ty\n  ```\nd: 2024-13-45\n"
    assert read(text) == {"a": [64, 64], "b": "“q”", "c": "x:\ty\n```\n", "d": "2024-13-45"}


def test_an_alias_is_text_only_where_text_belongs(read):
    text = "run: [{params: &p {v: 1.10}}]\nmodel: {params: {<<: *p, w: !!float 1e-3, x: =}}"
    assert read(text) == {
        "run": [{"params": {"v": "1.10"}}],
        "model": {"params": {"v": 1.1, "w": 0.001, "x": "="}},
    }


def test_what_goes_into_a_command_stays_as_typed(read):
    stage = "{name: 1, command: true, params: {v: 1.10, l: [no, 0x10]}, resources: {gpus: 1}}"
    text = f"{{run: [{stage}], matrix: {{run.1.env.V: [1.10]}}, model: {{params: {{v: 1.10}}}}}}"
    params = {"v": "1.10", "l": ["no", "0x10"]}
    assert read(f"experiments: {{run: {text}}}")["experiments"]["run"] == {
        "run": [{"name": "1", "command": "true", "params": params, "resources": {"gpus": 1}}],
        "matrix": {"run.1.env.V": ["1.10"]},
        "model": {"params": {"v": 1.1}},
    }


@given(
    st.lists(st.tuples(st.integers(0, len(CLEAN)), st.sampled_from("\t\n :,-[]{}*&!|'\"#%?<\0")))
)
def test_no_slip_of_the_hand_gives_a_traceback(read, slips):
    text = CLEAN
    for place, character in slips:
        text = text[:place] + character + text[place:]
    try:
        outcome = read(text)
    except LonghaulError as error:
        outcome = str(error)
    assert isinstance(outcome, dict) or ("c.yaml" in outcome and "\n" not in outcome)
