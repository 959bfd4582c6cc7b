"""Reading a config file, with an error that names the line and the fix if it is not valid."""

import re
from pathlib import Path
from typing import Any

import yaml

from longhaul.config.limits import read_bounded
from longhaul.config.parsing import AmbiguousYamlError, parsed
from longhaul.errors import LonghaulError
from longhaul.tables import decoded

FIXES = {
    "alias": 'put a pattern in quotes, as "*"',
    "escape": "put text with backslashes in single quotes",
    "'\\t'": "indent with spaces, not tabs",
    "quoted scalar": "close each quote",
    "flow": "close each bracket, and put text that has {, [ or a comma in quotes",
    "mapping values": "line up the keys of a group, and put text that has `: ` in quotes",
    "any token": "put that text in quotes",
}


def read_values(path: Path) -> dict[str, Any]:
    try:
        # Bytes of another encoding do no harm in a comment, and are refused anywhere else.
        text = decoded(read_bounded(path), fallback="utf-8").rstrip("\0")
    except OSError as error:
        raise LonghaulError(f"{path} cannot be read ({error.strerror}). Check its path.") from None
    text = re.sub(r"(?s)\A(\s*)```\w* *(\n.*\n)```\s*\Z", r"\1\2", text)
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        # Pasted text has no-break spaces. YAML reads them as letters, and reports a later line.
        if re.match(r"[ -]*\xa0|[^#]*:\xa0", line):
            raise LonghaulError(f"{path}, line {number} has a no-break space. Type a plain one.")
    try:
        values = parsed(text)
    except AmbiguousYamlError as error:
        raise LonghaulError(f"{path}, {error}.") from None
    except yaml.MarkedYAMLError as error:
        raise LonghaulError(f"{path}, {_describe_error(error, lines)}.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        cause = str(error).splitlines()[0]
        raise LonghaulError(f"{path} is not YAML ({cause}). Save it as UTF-8 text.") from None
    if not isinstance(values, dict | None):
        raise LonghaulError(f"{path} must hold keys and values, such as `experiments:`.")
    return values or {}


def _describe_error(error: yaml.MarkedYAMLError, lines: list[str]) -> str:
    what = f"{error.context} {error.problem}"
    at = error.problem_mark.line if error.problem_mark else 0
    if "given twice" in what:
        return f"line {at + 1}: {error.problem}. Merge the two, or keep one"
    if "flow" in what and (name := re.search(r"\S{1,200}\.py: +\w+", "".join(lines[at : at + 1]))):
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
    fixes = (fix for sign, fix in FIXES.items() if sign in what)
    fix = next(fixes, "line up the keys of a group, and put text that starts with { in quotes")
    return f"line {at + 1}: {error.problem}. Correct the YAML there; {fix}"
