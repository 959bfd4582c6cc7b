"""Real bash is the judge of whether a value has stayed text."""

import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.stages.commands.quoting import script

# Each prints the value, and then a NUL.
PLACES = [
    r"printf '%s\0' {v}",
    r"printf '%s\0' '{v}'",
    r'printf "%s\0" "{v}"',
    r"printf '%s\0' $'{v}'",
    "# it's a comment\nprintf '%s\\0' {v} # and \"another",
    r"""printf '%s\0' "$(printf '%s.' {v})" | head -c -2; printf '\0'""",
    r"""x="`printf '%s.' '{v}'`"; printf '%s\0' "${x%.}" """,
    r""": \' $((1 << 2)) a#'b' <<< "'"; printf '%s\0' "${unset:-{v}}" """,
    "head -c -1 <<END\n{v}\nEND\nprintf '\\0'",
    "head -c -1 <<'END'\n{v}\nEND\n: <<-X\n\tit's\n\tX\nprintf '\\0'",
    r"""printf '%s\0' "$FROM_ENV" """,
]
AWKWARD = st.text("'\"`$\\ \n\t(){}*?;&|<>!#~=-aé", max_size=12)


def printed(command, values, env=None):
    text = script(command, values, env or {}, "the stage")
    return subprocess.run(["bash", "-c", text], capture_output=True, check=True).stdout.decode()


@given(AWKWARD)
@example("$(echo run) `echo run` '; echo run; ' \"; echo run; \" {v} *")
def test_a_value_stays_text_wherever_it_stands(value):
    found = printed("\n".join(PLACES), {"v": value}, {"FROM_ENV": "{v}"})
    assert found.split("\0")[:-1] == [value] * len(PLACES)


def test_a_list_is_a_word_for_each_item_unless_it_is_in_quotes():
    assert printed("printf '[%s]' {v} '{v}'", {"v": ["a b", "*"]}) == "[a b][*][a b *]"


def test_other_braces_are_left_alone():
    command = "x=1; echo ${x} ${{x}} {a,b} {1..2} {} {{v}} | awk '{print $0}'"
    assert printed(command, {"v": "no"}) == "1 1 a b 1 2 {} {v}\n"


def test_a_variable_takes_other_variables_and_runs_nothing(monkeypatch):
    monkeypatch.setenv("BASE", "/a b")
    env = {"A": "$BASE/x:${BASE}y $(echo no) $$BASE", "B": "<$A>"}
    assert printed('echo "$B"', {}, env) == "</a b/x:/a by $(echo no) $BASE>\n"


def test_arithmetic_takes_whole_numbers_only():
    assert printed("echo $(( ({n} + 1) * {n} ))", {"n": "3"}) == "12\n"
    with pytest.raises(LonghaulError, match="only whole numbers"):
        printed("echo $(( {n} ))", {"n": "a[$(echo run)]"})


def test_a_value_cannot_end_a_here_document():
    with pytest.raises(LonghaulError, match="would end its here-document"):
        printed("cat <<'END'\n{v}\nEND", {"v": "END\necho run"})
