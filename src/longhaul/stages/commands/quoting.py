"""From a command with placeholders to a bash script in which every value stays text.

A value goes into a variable, and its placeholder becomes ${NAME+"$NAME"}. bash reads that as one
piece of text wherever it stands: bare, in double quotes, in a pattern or in a here-document, at any
depth. Only single quotes have to be told from all else, and bash itself is asked whether they have
been. A variable's content is never read as code, except in arithmetic, which takes only numbers.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from longhaul.config.placeholders import PLACEHOLDER, named_in
from longhaul.errors import LonghaulError

Value = str | Sequence[str]

# Linux passes no longer argument or variable than 128 KiB. A path is put before the command.
MOST_SCRIPT_BYTES = 2**17 - 2**12
# With each value as often as it is named.
MOST_FILLED_CHARACTERS = 2**24
MOST_NESTED_DOCUMENTS = 16

BARE, BACKTICKS, COMMENT, DOCUMENT = "(", "`", "#", "<<"
SUM, TERM, INDEX, SLICE = "((", "( within ((", "[", "${name:"
ARITHMETIC = (SUM, TERM, INDEX, SLICE)
SINGLE, ESCAPING, DOUBLE = "'", "$'", '"'
# Within these, a closing bracket ends nothing.
CASE, EXPANSION = "case", "${"
TEXT = '${%(text)s+"$%(text)s"}'
# For each kind of place: how a variable is written in it, what ends it, and what may begin in it.
_EXPANSIONS = {"$((": SUM, "$(": BARE, "$[": INDEX, "`": BACKTICKS}
_QUOTES = _EXPANSIONS | {"${": EXPANSION, "$'": ESCAPING, "'": SINGLE, '"': DOUBLE}
_ALL = _QUOTES | {"((": SUM, "(": BARE}
PLACES: dict[str, tuple[str, str | None, dict[str, str]]] = {
    BARE: (TEXT, ")", _ALL),
    CASE: (TEXT, None, _ALL),
    BACKTICKS: (TEXT, "`", _ALL),
    EXPANSION: (TEXT, "}", _QUOTES),
    COMMENT: (TEXT, None, {}),
    SUM: ("${%(text)s}", "))", _EXPANSIONS | {"(": TERM}),
    TERM: ("${%(text)s}", ")", _EXPANSIONS | {"(": TERM}),
    INDEX: ("${%(text)s}", "]", _EXPANSIONS | {"[": INDEX}),
    SLICE: ("${%(text)s}", "}", _EXPANSIONS | {"${": SLICE}),
    DOCUMENT: (TEXT, None, _EXPANSIONS),
    SINGLE: ("'\"$%(text)s\"'", "'", {}),
    ESCAPING: ("'\"$%(text)s\"$'", "'", {}),
    DOUBLE: (TEXT, '"', _EXPANSIONS),
}
CODE = (BARE, CASE, BACKTICKS)
# What leaves a script sound in a place of that kind, and not if the place was misjudged.
PROBES = {SINGLE: '"', ESCAPING: '"'} | dict.fromkeys((BARE, CASE, DOUBLE), '"\\\'"')
MOST_PROBES = 100
CASE_WORD = re.compile(r"(case)\s|esac(?![^\s;&|)`<>])")
# What comes before a word that starts a command.
COMMAND_START = re.compile(
    r"(^|[\n;&|(){`!]|\s(then|do|else|elif|if|while|until|time|in)[ \t])[ \t]*\Z"
)
# ${name:start:length} and ${name[index]}, up to where their arithmetic begins.
PART = re.compile(r"\$\{[#!]?(?:\w+|[@*])(?:(?P<slice>(?:\[[\w@*]+\])?:(?![-=?+]))|\[)")
HERE_DOCUMENT = re.compile(r"""(?<!<)<<(-?)[ \t]*((?:'[^'\n]*'|"[^"\n]*"|[^\s<>;&|()'"])+)""")
IN_A_VARIABLE = re.compile(rf"\$\$|\$\{{(?P<a>\w+)\}}|\$(?P<b>[A-Za-z_]\w*)|{PLACEHOLDER.pattern}")


class Script(NamedTuple):
    setting: str  # sets the variables. It holds the values, which no other user may see
    command: str


def script(command: str, values: Mapping[str, Value], env: Mapping[str, str], label: str) -> Script:
    _require_short([command, *env.values()], values, label)
    filler = _Filler(values, label)
    body = filler.fill(command, BARE)
    lines = ["set -eo pipefail"]
    for name, variable in filler.variables.items():
        lines.append(f"export {variable}={shlex.quote(_joined(value := values[name]))}")
        lines += [] if isinstance(value, str) else [f"{variable}_ITEMS=({shlex.join(value)})"]
    lines += [f"export {name}={_expanding(text, values)}" for name, text in env.items()]
    setting = "\n".join(lines)
    if odd := re.search("[\0\ud800-\udc7f\udd00-\udfff]", setting + body):
        raise LonghaulError(f"{label} holds {odd[0]!r}, which bash cannot be given. Remove it.")
    if len(os.fsencode(setting + body)) > MOST_SCRIPT_BYTES:
        raise _too_long(label)
    filler.confirm()
    return Script(setting, body)


def readable(command: str, values: Mapping[str, Value]) -> str:
    """With the values in place as they are: where nothing is read as code."""
    return PLACEHOLDER.sub(lambda found: found["kept"] or _joined(values[found["name"]]), command)


def _require_short(texts: Sequence[str], values: Mapping[str, Value], label: str) -> None:
    if sum(map(len, texts)) > MOST_SCRIPT_BYTES:
        raise _too_long(label)
    lengths = {name: len(_joined(value)) for name, value in values.items()}
    named = (found["name"] for text in texts for found in PLACEHOLDER.finditer(text))
    if sum(lengths.get(name, 0) for name in named) > MOST_FILLED_CHARACTERS:
        raise _too_long(label)


def _too_long(label: str) -> LonghaulError:
    return LonghaulError(
        f"{label} is longer, with its values, than the {MOST_SCRIPT_BYTES:,} bytes that bash can "
        "be given. Move the long part to a file, and list that in `code`."
    )


def _joined(value: Value) -> str:
    return value if isinstance(value, str) else " ".join(value)


def _expanding(text: str, values: Mapping[str, Value]) -> str:
    """One word, in which the shell fills in only $NAME and ${NAME}."""
    word, end = "", 0
    for found in IN_A_VARIABLE.finditer(text):
        word += shlex.quote(text[end : found.start()])
        if variable := found["a"] or found["b"]:
            word += f'"${{{variable}}}"'
        else:
            word += shlex.quote("$" if found[0] == "$$" else readable(found[0], values))
        end = found.end()
    return word + shlex.quote(text[end:])


class _Filler:
    def __init__(self, values: Mapping[str, Value], label: str) -> None:
        self._values, self._label = values, label
        self.variables: dict[str, str] = {}
        self._pieces: list[str] = []
        # Which of the pieces are placeholders that bash can be asked about, with name and place.
        self._judged: list[tuple[int, str, str]] = []

    def confirm(self) -> None:
        """Only a command that nests one construct in another can have been misread."""
        whole = "".join(self._pieces)
        if not re.search(r"\$\(|\$\{(?!LONGHAUL_VALUE)|<<", whole):
            return
        for at, name, place in self._judged[:MOST_PROBES]:
            probed = "".join([*self._pieces[:at], PROBES[place], *self._pieces[at + 1 :]])
            if not _parses(probed) and _parses(whole):
                raise LonghaulError(
                    f"{self._label} has {{{name}}} where its quotes are unclear. Give it to a "
                    f'variable first, as in value={{{name}}}, and write "$value" there.'
                )

    def fill(self, text: str, outermost: str, depth: int = 0) -> str:
        """`depth` counts the here-documents around the text."""
        if depth > MOST_NESTED_DOCUMENTS:
            raise LonghaulError(
                f"{self._label} has more than {MOST_NESTED_DOCUMENTS} here-documents within each "
                "other. Check the line that should end each."
            )
        places, documents, filled, at = [outermost], list[re.Match[str]](), list[str](), 0
        while at < len(text):
            place, piece = places[-1], text[at]
            _, ending, beginnings = PLACES[place]
            is_code = place in CODE
            if found := PLACEHOLDER.match(text, at):
                if found["name"] and place in PROBES and not (depth or BACKTICKS in places):
                    self._judged.append((len(filled), found["name"], place))
                filled.append(found["kept"] or self._of(found["name"], place))
                at = found.end()
                continue
            if piece == "\n" and (is_code or place == COMMENT):
                if place == COMMENT:
                    places.pop()
                filled.append(piece)
                at += 1
                while documents:
                    body, at = self._document(documents.pop(0), text, at, depth, places)
                    filled.append(body)
                continue
            if piece == "\\" and place not in (SINGLE, COMMENT):
                piece = text[at : at + 2]
            elif ending and len(places) > 1 and text.startswith(ending, at):
                piece = ending
                places.pop()
            elif is_code and piece == "#" and text[at - 1 : at] in " \t\n;&|(":
                places.append(COMMENT)
            elif (
                is_code
                and (found := CASE_WORD.match(text, at))
                and COMMAND_START.search(text[max(0, at - 200) : at])
            ):
                if found[1]:
                    places.append(CASE)
                elif place == CASE:
                    places.pop()
            elif is_code and (found := HERE_DOCUMENT.match(text, at)):
                piece = found[0]
                documents.append(found)
            elif beginnings and place != SLICE and (found := PART.match(text, at)):
                piece = found[0]
                places.append(SLICE if found["slice"] else INDEX)
            elif begun := next((each for each in beginnings if text.startswith(each, at)), None):
                # In ${{name}}, the doubled braces are ours.
                piece = "$" if text.startswith("${{", at) else begun
                places += [beginnings[begun]] if piece == begun else []
            filled.append(piece)
            at += len(piece)
        self._pieces = filled
        return "".join(filled)

    def _of(self, name: str, place: str) -> str:
        variable = self.variables.setdefault(name, f"LONGHAUL_VALUE_{len(self.variables)}")
        # Arithmetic is the one place where bash does read a variable as code.
        if place in ARITHMETIC and not re.fullmatch(r"[-+]?[0-9]+", _joined(self._values[name])):
            raise LonghaulError(
                f"{self._label} has {{{name}}} within arithmetic, an index or a slice, which takes "
                f"only whole numbers, and it is {self._values[name]!r}. Correct it, or give it to "
                "a variable first."
            )
        if place in (*CODE, EXPANSION) and not isinstance(self._values[name], str):
            return f'"${{{variable}_ITEMS[@]}}"'
        return PLACES[place][0] % {"text": variable}

    def _document(
        self, opening: re.Match[str], text: str, start: int, depth: int, places: Sequence[str]
    ) -> tuple[str, int]:
        """A here-document's lines with its last, and where the command goes on."""
        word, tabs = re.sub(r"""['"\\]""", "", opening[2]), r"\t*" if opening[1] else ""
        last = re.compile(rf"^{tabs}{re.escape(word)}$\n?", re.MULTILINE).search(text, start)
        stop, end = last.span() if last else (len(text), len(text))
        # A backslash at a line's end only joins the word's two halves.
        if word == opening[2].removesuffix("\\"):
            return self.fill(text[start:stop], DOCUMENT, depth + 1) + text[stop:end], end
        # With its word in quotes, it expands nothing, so the values themselves go in.
        body = readable(text[start:stop], self._values)
        if not named_in([text[start:stop]]):
            return body + text[stop:end], end
        if depth or BACKTICKS in places:
            raise LonghaulError(
                f"{self._label} has a placeholder in a quoted here-document, within backticks or "
                "another here-document, which its value could end. Move it out of those."
            )
        # Within $( ), bash also ends it at a line that starts with the word and has a bracket.
        ends = re.compile(rf"^{tabs}{re.escape(word)}(?:$|.*\))", re.MULTILINE)
        if len(ends.findall(body)) > len(ends.findall(text[start:stop])):
            raise LonghaulError(
                f"{self._label} has a value with the line {word}, which would end its "
                "here-document. End that with another word."
            )
        return body + text[stop:end], end


def _parses(text: str) -> bool:
    words = ["bash", "-n", "-O", "extglob"]
    return not subprocess.run(words, input=os.fsencode(text), capture_output=True).returncode
