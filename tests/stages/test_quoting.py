"""Real bash is the judge of whether a value has stayed text."""

import os
import subprocess
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.stages.commands.quoting import MAX_SCRIPT_BYTES, script
from tests.capped import refusals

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
    text = "\n".join(script(command, values, env or {}, "the stage"))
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


@pytest.mark.parametrize(
    "command",
    ["echo $[{n}]", "echo ${x:{n}}", 'echo "${x:${#y}:{n}}"', "echo ${a[{n}]}", "echo ${a[@]:{n}}"],
)
def test_an_index_and_a_slice_are_arithmetic_too(command):
    start = "x=abc; a=(p q); "
    assert printed(start + command, {"n": "1"}) == printed(start + command.replace("{n}", "1"), {})
    with pytest.raises(LonghaulError, match="only whole numbers"):
        printed(start + command, {"n": "a[$(echo run)]"})


def test_text_may_follow_an_index_or_a_slice():
    command = 'x=abc; a=(p); echo ${x:1:${#a[@]}}{v} "${a[1]:-{v}}" ${a[0]}{v}'
    assert printed(command, {"v": "* *"}) == "b* * * * p* *\n"


@pytest.mark.parametrize(
    ("command", "value"),
    [
        ("x=$(cat <<'END'\n{v}\nEND\n)", "END)\necho run"),
        ("x=`cat <<'END'\n{v}\nEND\n`", "`; echo run; `"),
        ("cat <<A\n$(cat <<'B'\n{v}\nB\n)\nA", "A\necho run"),
    ],
)
def test_a_value_cannot_end_what_is_around_a_here_document(command, value):
    with pytest.raises(LonghaulError, match="here-document"):
        printed(command, {"v": value})


def test_a_line_of_the_commands_own_may_start_as_a_here_documents_last():
    assert printed("cat <<'END'\nENDS = f({v})\nEND", {"v": "1"}) == "ENDS = f(1)\n"


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=40))
@example("\x01\x7f\r\u2028\\\n")
def test_any_text_reaches_a_program_as_it_is(value):
    found = printed("\n".join(PLACES[:4] + PLACES[-3:]), {"v": value}, {"FROM_ENV": "{v}"})
    assert found.split("\0")[:-1] == [value] * 7


PIECES = ["{v}", "{{v}}", "${", "$(", "$((", "$[", "${x:", "${a[", "$'", "<<A", "<<'A'", "<<-A"]
PIECES += ["A", "\nA\n", "echo ", "cat ", *"'\"`()[]{}#\\\n\t ;\0\ud800"]
COMMANDS = st.lists(st.sampled_from(PIECES), max_size=14).map("".join)


@settings(max_examples=300)
@given(COMMANDS, COMMANDS)
def test_any_command_gives_a_script_that_bash_can_be_given_or_one_error(command, variable):
    with suppress(LonghaulError):
        text = "".join(script(command, {"v": "1"}, {"NAME": variable}, "the stage"))
        assert b"\0" not in os.fsencode(text)


def wrapped(inner):
    forms = ['"$(echo %s)"', "$(echo %s)", "${unset:-%s}", "$( (echo %s) )", "${a[0]}%s"]
    forms += ['"$(cat <<A\n$(echo %s)\nA\n)"', "$(: '\")' # it's )\necho %s)", "%s$((1<<2))"]
    return st.builds(str.__mod__, st.sampled_from(forms), inner)


@given(st.recursive(st.sampled_from(["{v}", "'{v}'", '"{v}"', "$'{v}'"]), wrapped, max_leaves=4))
def test_no_value_is_run_however_deep_it_stands(word):
    # Only by being run could it print the number.
    value = "$(echo $((6*7))) `echo $((6*7))` '; echo $((6*7)); ' \"; echo $((6*7)); \" a[$((6*7))]"
    text = "\n".join(script(f"echo {word}", {"v": value}, {}, "the stage"))
    done = subprocess.run(["bash", "-c", text], capture_output=True, text=True)
    assert "42" not in done.stdout + done.stderr


def test_a_script_may_be_as_long_as_an_argument_can():
    room = MAX_SCRIPT_BYTES - len("".join(script("echo {v}", {"v": "x"}, {}, "the stage"))) + 1
    assert printed("echo {v}", {"v": "x" * room}) == "x" * room + "\n"
    with pytest.raises(LonghaulError, match="list that in `code`"):
        printed("echo {v}", {"v": "x" * (room + 1)})


def test_commands_past_the_limits_are_refused_in_little_memory_and_time():
    messages = refusals(
        "from longhaul.stages.commands.quoting import script",
        "script('(' * 10**8, {}, {}, 'it')",
        """script("cat <<'A'\\n" + '{v}' * 40_000, {'v': 'x' * 100_000}, {}, 'it')""",
        "script(':', {'v': 'x' * 100_000}, {'A': '{v}' * 40_000}, 'it')",
        "script('$(cat <<A\\n' * 10_000, {}, {}, 'it')",
        memory_mb=500,
        cpu_s=10,
    )
    assert ["longer" in message for message in messages] == [True, True, True, False]
    assert "here-documents within each other" in messages[-1]


# Each runs the command in it, and gives what that prints.
CONSTRUCTS = [
    "case a in a) %s;; esac",
    "case a in (b) :;; a | c) %s\nesac",
    "case {v} in {v}) %s;; *) echo other;; esac",
    "if [[ {v} == {v} && ab =~ (a|c)b ]]; then %s; fi",
    "for i in 1; do %s; done",
    "f() { %s; }; f",
    "( %s )",
    ": ${x%%)} ${x/(/} case esac; %s",
    'printf %%s "$( %s )"',
    'printf %%s "$(: ${x:-)}; %s)"',
    "cat <( %s )",
    'printf %%s "${unset:-$( %s )}"',
]
WORDS = ["{v}", "'{v}'", '"{v}"', "$'{v}'", '"${unset:-"{v}"}"', "${unset:-'{v}'}"]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(CONSTRUCTS), max_size=4), st.sampled_from(WORDS), AWKWARD)
@example([CONSTRUCTS[0], CONSTRUCTS[8]], "{v}", "my scan *")
def test_a_value_stays_text_within_any_constructs(constructs, word, value):
    command = f"printf '[%s]' {word}"
    for construct in constructs:
        command = construct % command
    assert printed(command, {"v": value}) == f"[{value}]"


def test_a_value_is_no_pattern():
    command = 'x="ab*"; echo "${x#{v}}" ${x%{v}} "${x/b/{w}}"; case ab in {v}) echo matches;; esac'
    assert printed(command, {"v": "*", "w": "&"}) == "ab* ab a&*\n"


def test_bash_is_asked_about_quotes_that_may_have_been_misread():
    with pytest.raises(LonghaulError, match=r"\{v\} where its quotes are unclear"):
        printed("""x=ab; echo "${x#'{v}'}" """, {"v": "a"})
