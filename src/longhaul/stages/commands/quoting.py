"""Turns a command with placeholders into a bash script in which no value can be run as code.

Each value is put in a variable, and its placeholder becomes ${NAME+"$NAME"}. bash treats that as
one string in any context: unquoted, in double quotes, in a pattern or in a here-document, at any
depth. Only single quotes need different handling, and `bash -n` confirms that they were detected
correctly. bash evaluates a variable's content only in arithmetic, where values must be integers.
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

# Linux limits an argument or variable to 128 KiB. Leave room for the path that is prepended.
MAX_SCRIPT_BYTES = 2**17 - 2**12
# The limit on all values together, counting each once per use.
MAX_FILLED_CHARACTERS = 2**24
MAX_NESTED_HEREDOCS = 16

BARE, BACKTICKS, COMMENT, HEREDOC = "(", "`", "#", "<<"
SUM, TERM, INDEX, SLICE = "((", "( within ((", "[", "${name:"
ARITHMETIC = (SUM, TERM, INDEX, SLICE)
SINGLE, ESCAPING, DOUBLE = "'", "$'", '"'
# In these contexts, a closing parenthesis does not end a subshell.
CASE, EXPANSION = "case", "${"
TEXT = '${%(text)s+"$%(text)s"}'
# For each lexical context: how to write a variable, what closes it, and what can open inside it.
_EXPANSIONS = {"$((": SUM, "$(": BARE, "$[": INDEX, "`": BACKTICKS}
_QUOTES = _EXPANSIONS | {"${": EXPANSION, "$'": ESCAPING, "'": SINGLE, '"': DOUBLE}
_ALL = _QUOTES | {"((": SUM, "(": BARE}
CONTEXTS: dict[str, tuple[str, str | None, dict[str, str]]] = {
    BARE: (TEXT, ")", _ALL),
    CASE: (TEXT, None, _ALL),
    BACKTICKS: (TEXT, "`", _ALL),
    EXPANSION: (TEXT, "}", _QUOTES),
    COMMENT: (TEXT, None, {}),
    SUM: ("${%(text)s}", "))", _EXPANSIONS | {"(": TERM}),
    TERM: ("${%(text)s}", ")", _EXPANSIONS | {"(": TERM}),
    INDEX: ("${%(text)s}", "]", _EXPANSIONS | {"[": INDEX}),
    SLICE: ("${%(text)s}", "}", _EXPANSIONS | {"${": SLICE}),
    HEREDOC: (TEXT, None, _EXPANSIONS),
    SINGLE: ("'\"$%(text)s\"'", "'", {}),
    ESCAPING: ("'\"$%(text)s\"$'", "'", {}),
    DOUBLE: (TEXT, '"', _EXPANSIONS),
}
CODE = (BARE, CASE, BACKTICKS)
# Text that parses in each context, but causes a syntax error if the context was misdetected.
PROBES = {SINGLE: '"', ESCAPING: '"'} | dict.fromkeys((BARE, CASE, DOUBLE), '"\\\'"')
MAX_PROBES = 100
CASE_WORD = re.compile(r"(case)\s|esac(?![^\s;&|)`<>])")
# Matches the text before a word that is in command position.
COMMAND_START = re.compile(
    r"(^|[\n;&|(){`!]|\s(then|do|else|elif|if|while|until|time|in)[ \t])[ \t]*\Z"
)
# ${name:start:length} and ${name[index]}, up to where their arithmetic begins.
PART = re.compile(r"\$\{[#!]?(?:\w+|[@*])(?:(?P<slice>(?:\[[\w@*]+\])?:(?![-=?+]))|\[)")
HERE_DOCUMENT = re.compile(r"""(?<!<)<<(-?)[ \t]*((?:'[^'\n]*'|"[^"\n]*"|[^\s<>;&|()'"])+)""")
IN_A_VARIABLE = re.compile(rf"\$\$|\$\{{(?P<a>\w+)\}}|\$(?P<b>[A-Za-z_]\w*)|{PLACEHOLDER.pattern}")


class Script(NamedTuple):
    preamble: str  # sets the variables. It holds the values, so other users must not see it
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
    if invalid := re.search("[\0\ud800-\udc7f\udd00-\udfff]", setting + body):
        raise LonghaulError(f"{label} holds {invalid[0]!r}, which bash cannot be given. Remove it.")
    if len(os.fsencode(setting + body)) > MAX_SCRIPT_BYTES:
        raise _too_long(label)
    filler.verify()
    return Script(setting, body)


def readable(command: str, values: Mapping[str, Value]) -> str:
    """Substitutes the values verbatim, for text that bash will not evaluate."""
    return PLACEHOLDER.sub(lambda found: found["kept"] or _joined(values[found["name"]]), command)


def _require_short(texts: Sequence[str], values: Mapping[str, Value], label: str) -> None:
    if sum(map(len, texts)) > MAX_SCRIPT_BYTES:
        raise _too_long(label)
    lengths = {name: len(_joined(value)) for name, value in values.items()}
    named = (found["name"] for text in texts for found in PLACEHOLDER.finditer(text))
    if sum(lengths.get(name, 0) for name in named) > MAX_FILLED_CHARACTERS:
        raise _too_long(label)


def _too_long(label: str) -> LonghaulError:
    return LonghaulError(
        f"{label} is longer, with its values, than the {MAX_SCRIPT_BYTES:,} bytes that bash can "
        "be given. Move the long part to a file, and list that in `code`."
    )


def _joined(value: Value) -> str:
    return value if isinstance(value, str) else " ".join(value)


def _expanding(text: str, values: Mapping[str, Value]) -> str:
    """Quotes text as one shell word in which only $NAME and ${NAME} are expanded."""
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
        # The placeholders that `bash -n` can verify: index in `_pieces`, name and context.
        self._to_verify: list[tuple[int, str, str]] = []

    def verify(self) -> None:
        """Checks the detected contexts with `bash -n`.

        Only nested constructs can be misdetected.
        """
        whole = "".join(self._pieces)
        if not re.search(r"\$\(|\$\{(?!LONGHAUL_VALUE)|<<", whole):
            return
        for at, name, context in self._to_verify[:MAX_PROBES]:
            probed = "".join([*self._pieces[:at], PROBES[context], *self._pieces[at + 1 :]])
            if not _parses(probed) and _parses(whole):
                raise LonghaulError(
                    f"{self._label} has {{{name}}} where its quotes are unclear. Give it to a "
                    f'variable first, as in value={{{name}}}, and write "$value" there.'
                )

    def fill(self, text: str, outermost: str, depth: int = 0) -> str:
        """Replaces the placeholders in `text`. `depth` counts the enclosing here-documents."""
        if depth > MAX_NESTED_HEREDOCS:
            raise LonghaulError(
                f"{self._label} has more than {MAX_NESTED_HEREDOCS} here-documents within each "
                "other. Check the line that should end each."
            )
        contexts, documents, filled, at = [outermost], list[re.Match[str]](), list[str](), 0
        while at < len(text):
            context, piece = contexts[-1], text[at]
            _, closer, openers = CONTEXTS[context]
            is_code = context in CODE
            if found := PLACEHOLDER.match(text, at):
                if found["name"] and context in PROBES and not (depth or BACKTICKS in contexts):
                    self._to_verify.append((len(filled), found["name"], context))
                filled.append(found["kept"] or self._expansion(found["name"], context))
                at = found.end()
                continue
            if piece == "\n" and (is_code or context == COMMENT):
                if context == COMMENT:
                    contexts.pop()
                filled.append(piece)
                at += 1
                while documents:
                    body, at = self._heredoc(documents.pop(0), text, at, depth, contexts)
                    filled.append(body)
                continue
            if piece == "\\" and context not in (SINGLE, COMMENT):
                piece = text[at : at + 2]
            elif closer and len(contexts) > 1 and text.startswith(closer, at):
                piece = closer
                contexts.pop()
            elif is_code and piece == "#" and text[at - 1 : at] in " \t\n;&|(":
                contexts.append(COMMENT)
            elif (
                is_code
                and (found := CASE_WORD.match(text, at))
                and COMMAND_START.search(text[max(0, at - 200) : at])
            ):
                if found[1]:
                    contexts.append(CASE)
                elif context == CASE:
                    contexts.pop()
            elif is_code and (found := HERE_DOCUMENT.match(text, at)):
                piece = found[0]
                documents.append(found)
            elif openers and context != SLICE and (found := PART.match(text, at)):
                piece = found[0]
                contexts.append(SLICE if found["slice"] else INDEX)
            elif opener := next((each for each in openers if text.startswith(each, at)), None):
                # In ${{name}}, the doubled braces are longhaul's escape.
                piece = "$" if text.startswith("${{", at) else opener
                contexts += [openers[opener]] if piece == opener else []
            filled.append(piece)
            at += len(piece)
        self._pieces = filled
        return "".join(filled)

    def _expansion(self, name: str, context: str) -> str:
        variable = self.variables.setdefault(name, f"LONGHAUL_VALUE_{len(self.variables)}")
        # Arithmetic is the only context in which bash evaluates a variable's content.
        if context in ARITHMETIC and not re.fullmatch(r"[-+]?[0-9]+", _joined(self._values[name])):
            raise LonghaulError(
                f"{self._label} has {{{name}}} within arithmetic, an index or a slice, which takes "
                f"only whole numbers, and it is {self._values[name]!r}. Correct it, or give it to "
                "a variable first."
            )
        if context in (*CODE, EXPANSION) and not isinstance(self._values[name], str):
            return f'"${{{variable}_ITEMS[@]}}"'
        return CONTEXTS[context][0] % {"text": variable}

    def _heredoc(
        self, opening: re.Match[str], text: str, start: int, depth: int, contexts: Sequence[str]
    ) -> tuple[str, int]:
        """Returns a here-document's body and delimiter line, and the offset that follows them."""
        word, tabs = re.sub(r"""['"\\]""", "", opening[2]), r"\t*" if opening[1] else ""
        last = re.compile(rf"^{tabs}{re.escape(word)}$\n?", re.MULTILINE).search(text, start)
        stop, end = last.span() if last else (len(text), len(text))
        # A trailing backslash is a line continuation, and does not quote the delimiter.
        if word == opening[2].removesuffix("\\"):
            return self.fill(text[start:stop], HEREDOC, depth + 1) + text[stop:end], end
        # A quoted delimiter disables expansion, so insert the values themselves.
        body = readable(text[start:stop], self._values)
        if not named_in([text[start:stop]]):
            return body + text[stop:end], end
        if depth or BACKTICKS in contexts:
            raise LonghaulError(
                f"{self._label} has a placeholder in a quoted here-document, within backticks or "
                "another here-document, which its value could end. Move it out of those."
            )
        # Inside $( ), a line that starts with the delimiter and contains `)` also ends it.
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
