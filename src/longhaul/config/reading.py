"""A config file as people type, paste and save it: its values, or the line that is unclear."""

import codecs
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from longhaul.errors import LonghaulError

# Their values stay as typed: YAML would read a checksum of digits alone as a number.
TEXT_KEYS = {
    "md5", "sha1", "sha256", "member", "members", "array", "path", "file", "field", "dataset",
    "datasets", "store", "results", "account", "partition", "qos", "constraint", "gpu_model",
    "setup", "container", "init_from", "token_env",
}  # fmt: skip
# Likewise within the groups that hold commands, where a parameter 1.10 is not 1.1.
TEXT_OF_COMMANDS = re.compile(
    r"(^|\.)(run|success|sabath)\b(.*\.)?"
    r"((?<=\.)(name|command|sh|python|exists|metric|commit|ref|code|label|manifest)"
    r"|(?<=\.)(params|env)\.[^.]+)$"
)
# The user's Python may call its parameters anything, and gets them as YAML reads them.
PARAMS_OF_PYTHON = re.compile(
    r"((^|\.)(model|loss|python)|:[\w.]+|prepare|while_loading)\.params\."
)
# In a matrix key, a stage goes by its name, which may be `prepare` or `model` too.
PARAMS_OF_A_STAGE = re.compile(r"(^|\.matrix\.)(dataset\.)?run\.[\w-]+\.params\.")
# YAML reads 010 as 8, and 1:30 as 90. As text, the first is 10 and the second an error.
MISREAD_NUMBER = re.compile(r"[-+]?(0\d+|[\d.]+:[\d:.]+)")
TEXT_TAG, NULL_TAG, MAP_TAG, MERGE_TAG, DATE_TAG = (
    f"tag:yaml.org,2002:{kind}" for kind in ("str", "null", "map", "merge", "timestamp")
)
# What a word processor or a web page leaves in a key or a value, and nobody means.
STRAYS = {
    "\ufffd": "is not UTF-8. Save it as UTF-8 text",
    "[\u200b\u2060\ufeff\xad]": "has an invisible character. Type that line again",
    "^[“”„‘’]": 'has curly quotes. Type straight ones, as "this"',
    "^[–—−][ .\\d]": "has a long dash. Type a plain -",
    "^\\w+：": "has a full-width colon. Type a plain one, and a space",
    "\xa0$": "has a no-break space. Remove it",
}
CURES = {
    "alias": 'put a pattern in quotes, as "*"',
    "escape": "put text with backslashes in single quotes",
    "'\\t'": "indent with spaces, not tabs",
    "quoted scalar": "close each quote",
    "flow": "close each bracket, and put text that has {, [ or a comma in quotes",
    "mapping values": "line up the keys of a group, and put text that has `: ` in quotes",
    "any token": "put that text in quotes",
}


class _Unclear(Exception):
    def __init__(self, mark: yaml.Mark | Any, complaint: str) -> None:
        super().__init__(f"line {mark.line + 1} {complaint}")


def is_text_key(name: str) -> bool:
    """`name` is dotted, and may lack its beginning."""
    if PARAMS_OF_PYTHON.search(name) and not PARAMS_OF_A_STAGE.search(name):
        return False
    return name.rpartition(".")[2] in TEXT_KEYS or bool(TEXT_OF_COMMANDS.search(name))


def read_values(path: Path) -> dict[str, Any]:
    try:
        text = _decoded(path.read_bytes())
    except OSError as error:
        raise LonghaulError(f"{path} cannot be read ({error.strerror}). Check its path.") from None
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        # They come with pasted text. YAML takes them for letters, and blames a later line.
        if re.match(r"[ -]*\xa0|[^#]*:\xa0", line):
            raise LonghaulError(f"{path}, line {number} has a no-break space. Type a plain one.")
    try:
        values = _parsed(text)
    except _Unclear as error:
        raise LonghaulError(f"{path}, {error}.") from None
    except yaml.MarkedYAMLError as error:
        raise LonghaulError(f"{path}, {_in_words(error, lines)}.") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise LonghaulError(f"{path} is not YAML ({cause}). Save it as UTF-8 text.") from None
    if not isinstance(values, dict | None):
        raise LonghaulError(f"{path} must hold keys and values, such as `experiments:`.")
    return values or {}


def _decoded(content: bytes) -> str:
    """Without what means nothing, and with each line at its number."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes of another encoding do no harm in a comment. STRAYS finds them anywhere else.
    text = content.decode("utf-16" if is_wide else "utf-8", errors="replace")
    text = re.sub(r"\r\n?", "\n", text).rstrip("\x1a\0")
    # Each of several files that were joined may bring its byte-order mark.
    text = re.sub(r"(?m)^\ufeff", "", text)
    return re.sub(r"(?s)\A(\s*)```\w* *(\n.*\n)```\s*\Z", r"\1\2", text)


def _parsed(text: str) -> Any:
    documents = [node for node in _composed(text) if node.tag != NULL_TAG]
    if len(documents) > 1:
        raise _Unclear(documents[1].start_mark, "starts a second document. Remove the --- above")
    for root in documents:
        _settle(root, "", ())
        return yaml.SafeLoader("").construct_document(root)
    return None


def _composed(text: str) -> list[yaml.Node]:
    """YAML allows a tab after a colon and at a line's end, which PyYAML does not."""
    while True:
        try:
            return list(yaml.compose_all(text, yaml.SafeLoader))
        except yaml.scanner.ScannerError as error:
            at = error.problem_mark.index if error.problem_mark else len(text)
            before, after = text[:at], text[at:]
            is_gap = re.match(r"\t[\t ]*(#|\n|\Z)", after) or before.rstrip(" ").endswith(":")
            if not (after.startswith("\t") and is_gap):
                raise
            text = f"{before} {after[1:]}"


def _settle(node: yaml.Node, name: str, above: tuple[yaml.Node, ...]) -> None:
    """Decide what is text, and refuse what could be read in two ways."""
    if any(node is each for each in above):
        raise _Unclear(node.start_mark, "has a group that holds itself. Remove its alias")
    if isinstance(node, yaml.ScalarNode):
        _refuse_strays(node)
        is_misread = node.tag == DATE_TAG or MISREAD_NUMBER.fullmatch(node.value)
        if node.tag != NULL_TAG and (is_misread or is_text_key(name)):
            node.tag = TEXT_TAG
    elif isinstance(node, yaml.SequenceNode):
        _refuse_split_numbers(node.value)
        for item in node.value:
            _settle(item, name, (*above, node))
    else:
        _settle_group(node, name, (*above, node))


def _settle_group(node: yaml.Node, name: str, above: tuple[yaml.Node, ...]) -> None:
    seen = set()
    for (_, value), (key, _) in pairwise(node.value):
        _refuse_split_numbers([value, key], surely=True)
    for place, (key, value) in enumerate(node.value):
        if key.tag == MERGE_TAG:
            _settle(value, name, above)
            continue
        if not isinstance(key, yaml.ScalarNode):
            raise _Unclear(key.start_mark, "has brackets where a key belongs. Put them in quotes")
        _refuse_strays(key)
        if key.value in seen:
            problem = f"{key.value} is given twice, and the first would be lost"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        seen.add(key.value)
        key.tag = TEXT_TAG
        # A group whose lines are all commented out must not remove the group, as null does.
        if value.tag == NULL_TAG and not value.value:
            node.value[place] = (key, yaml.MappingNode(MAP_TAG, []))
        # A dataset or an experiment may be called anything, `run` too.
        is_entry = name in (".datasets", ".experiments")
        _settle(value, f"{name}.{'*' if is_entry else key.value}", above)


def _refuse_strays(node: yaml.ScalarNode) -> None:
    for pattern, complaint in STRAYS.items():
        is_meant = node.style and pattern != "\ufffd"
        if not is_meant and re.search(pattern, node.value):
            raise _Unclear(node.start_mark, complaint)


def _refuse_split_numbers(items: list[yaml.Node], *, surely: bool = False) -> None:
    """Within brackets, the comma of 0,001 or 1,500 makes two items of one."""
    pairs = [(a, b) for a, b in pairwise(items) if _is_digits(a) and _is_digits(b)]
    tight = [(a, b) for a, b in pairs if b.start_mark.index == a.end_mark.index + 1]
    for first, second in tight:
        if surely or len(tight) < len(pairs) or re.match(r"0\d", second.value):
            raise _Unclear(
                first.start_mark,
                f"has {first.value},{second.value}, which could be one number or two. Write a "
                "number as 0.5 or 1500, and put a space after a comma between two",
            )


def _is_digits(node: yaml.Node) -> bool:
    is_bare = isinstance(node, yaml.ScalarNode) and not node.style
    return is_bare and bool(re.fullmatch(r"-?\d+([eE][-+]?\d+)?", node.value))


def _in_words(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    what = f"{error.context} {error.problem}"
    at = error.problem_mark.line if error.problem_mark else 0
    if "given twice" in what:
        return f"line {at + 1}: {error.problem}. Merge the two, or keep one"
    if "flow" in what and (name := re.search(r"\S+\.py: +\w+", "".join(lines[at : at + 1]))):
        return f"line {at + 1} has a space in {name[0]}. Remove it"
    if re.search("mapping values|simple key|document start", what):
        # A line that lacks its colon is noticed only at the next that has one.
        filled = [n for n, line in enumerate(lines[: at + 1]) if line.partition("#")[0].strip()]
        for number in filled[-2:]:
            if not re.search(r":(\s|$)|^\s*(- |---|[]}])", lines[number]):
                return (
                    f"line {number + 1} is no `key: value`. Put a colon and a space after the key, "
                    "or # before a remark"
                )
    if re.search("quoted scalar|flow", what) and error.context_mark and "escape" not in what:
        at = error.context_mark.line
    cures = (cure for sign, cure in CURES.items() if sign in what)
    cure = next(cures, "line up the keys of a group, and put text that starts with { in quotes")
    return f"line {at + 1}: {error.problem}. Correct the YAML there; {cure}"
