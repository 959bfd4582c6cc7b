"""A strict YAML parser: it keeps some values as strings, and rejects ambiguous or huge input."""

import re
from itertools import pairwise
from typing import Any

import yaml

from longhaul.config import limits

# Their values are always strings: YAML would read a checksum with no letters as a number.
TEXT_KEYS = {
    "md5", "sha1", "sha256", "member", "members", "array", "path", "file", "field", "dataset",
    "datasets", "store", "results", "account", "partition", "qos", "constraint", "gpu_model",
    "setup", "container", "init_from", "token_env", "freeze", "include", "exclude", "from_shards",
    "group", "pattern",
}  # fmt: skip
# The same within shell stages, where a parameter 1.10 must not become 1.1.
TEXT_OF_COMMANDS = re.compile(
    r"(^|\.)(run|success|sabath)\b(.*\.)?"
    r"((?<=\.)(name|command|sh|python|exists|metric|commit|ref|code|label|manifest)"
    r"|(?<=\.)(params|env)\.[^.]+)$"
)
# Parameters of the user's Python keep their YAML types, whatever they are named.
PARAMS_OF_PYTHON = re.compile(
    r"((^|\.)(model|loss|python)|:[\w.]+|prepare|while_loading)\.params\."
)
# A matrix key selects a shell stage by its name, which may itself be `prepare` or `model`.
PARAMS_OF_A_STAGE = re.compile(r"(^|\.matrix\.)(dataset\.)?run\.[\w-]+\.params\.")
# YAML reads 010 as 8, and 1:30 as 90. As text, the first is 10 and the second an error.
MISREAD_NUMBER = re.compile(r"[-+]?(0[\d_]+|[\d._]+:[\d:._]+)")
TEXT_TAG, INT_TAG, FLOAT_TAG, BOOL_TAG, NULL_TAG, MAP_TAG, MERGE_TAG = (
    f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "null", "map", "merge")
)
# Characters that come from pasting out of a word processor or a web page.
PASTED_CHARACTERS = {
    "\ufffd": "is not UTF-8. Save it as UTF-8 text",
    "\xad": "has an invisible character. Type that line again",
    "^[“”„‘’]": 'has curly quotes. Type straight ones, as "this"',
    "^[–—−][ .\\d]": "has a long dash. Type a plain -",
    "^\\w+：": "has a full-width colon. Type a plain one, and a space",
    "\xa0$": "has a no-break space. Remove it",
}


class AmbiguousYamlError(Exception):
    def __init__(self, mark: yaml.Mark | Any, problem: str) -> None:
        super().__init__(f"line {mark.line + 1} {problem}")


def is_text_key(name: str) -> bool:
    """`name` is a dotted key, or a suffix of one."""
    if PARAMS_OF_PYTHON.search(name) and not PARAMS_OF_A_STAGE.search(name):
        return False
    return name.rpartition(".")[2] in TEXT_KEYS or bool(TEXT_OF_COMMANDS.search(name))


def parsed(text: str) -> Any:
    """Raises UnclearError, or one of PyYAML's errors."""
    documents = [node for node in yaml.compose_all(text, _Loader) if node.tag != NULL_TAG]
    if len(documents) > 1:
        mark = documents[1].start_mark
        raise AmbiguousYamlError(mark, "starts a second document. Remove the --- above")
    return (
        _Loader("").construct_document(_with_string_tags(documents[0], "", 0))
        if documents
        else None
    )


class _Loader(yaml.SafeLoader):
    """Checks the size limits while it parses, before a huge document is built in memory."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._spaced = re.sub(r"[ \t]+", _as_spaces_if_a_gap, text) + "\0"
        self._size = self._level = 0
        self._sizes: dict[yaml.Node | None, int] = {}  # of each finished node

    def peek(self, index: int = 0) -> str:
        # The scanner tokenises by `peek`, but copies values from the original text.
        return self._spaced[self.pointer + index]

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event, before = self.peek_event(), self._size  # type: ignore[no-untyped-call]
        _refuse_tag(event)
        if self._level > limits.MOST_LEVELS:
            raise AmbiguousYamlError(event.start_mark, limits.TOO_DEEP)
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._size += limits.weight(getattr(event, "value", None))
            self._sizes[node] = self._size - before
        elif size := self._sizes.get(node):
            self._size += size
        else:
            raise AmbiguousYamlError(
                event.start_mark, "has a group that holds itself. Remove its alias"
            )
        if self._size > limits.MOST_VALUES:
            raise AmbiguousYamlError(event.start_mark, f"is where the file {limits.TOO_MANY}")
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, IndexError):
            problem = "has a number that cannot be read. If it is text, put it in quotes"
            raise AmbiguousYamlError(node.start_mark, problem) from None


def _as_spaces_if_a_gap(blanks: re.Match[str]) -> str:
    """YAML allows a tab after a colon and at a line's end, which PyYAML does not."""
    text, (start, end) = blanks.string, blanks.span()
    is_gap = text[start - 1 : start] == ":" or text[end : end + 1] in ("#", "\n", "")
    return " " * (end - start) if is_gap else blanks[0]


def _refuse_tag(event: Any) -> None:
    """YAML would drop the ! of `sh: ! grep …`, and so invert the condition."""
    allowed = (TEXT_TAG, INT_TAG, FLOAT_TAG) if isinstance(event, yaml.ScalarEvent) else ()
    if getattr(event, "tag", None) not in (None, *allowed):
        problem = "has a ! that YAML takes for a tag. Remove it, or put the text in quotes"
        raise AmbiguousYamlError(event.start_mark, problem)


def _with_string_tags(node: yaml.Node, name: str, level: int) -> yaml.Node:
    """A copy with strings tagged. An alias may be a string in one place and a number in another."""
    if level > limits.MOST_LEVELS:
        raise AmbiguousYamlError(node.start_mark, limits.TOO_DEEP)
    if isinstance(node, yaml.SequenceNode):
        _refuse_split_numbers(node.value)
        items = [_with_string_tags(item, name, level + 1) for item in node.value]
        return yaml.SequenceNode(node.tag, items, node.start_mark)
    if not isinstance(node, yaml.ScalarNode):
        return _mapping_with_string_tags(node, name, level + 1)
    _refuse_pasted_characters(node)
    is_typed = node.tag in (INT_TAG, FLOAT_TAG, BOOL_TAG) and not (
        MISREAD_NUMBER.fullmatch(node.value) or is_text_key(name)
    )
    return node if is_typed or node.tag == NULL_TAG else _as_text(node)


def _mapping_with_string_tags(node: yaml.Node, name: str, level: int) -> yaml.Node:
    for (_, value), (key, _) in pairwise(node.value):
        _refuse_split_numbers([value, key], surely=True)
    pairs, seen = [], set()
    for key, value in node.value:
        if key.tag == MERGE_TAG:
            pairs.append((key, _with_string_tags(value, name, level)))
            continue
        if not isinstance(key, yaml.ScalarNode):
            problem = "has brackets where a key belongs. Put them in quotes"
            raise AmbiguousYamlError(key.start_mark, problem)
        _refuse_pasted_characters(key)
        if key.value in seen:
            problem = f"{key.value} is given twice, and the first would be lost"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        seen.add(key.value)
        # A group whose lines are all commented out must not remove the group, as null does.
        if value.tag == NULL_TAG and not value.value:
            value = yaml.MappingNode(MAP_TAG, [], value.start_mark)
        # Mask the name of a dataset or an experiment, which may look like a setting, such as `run`.
        inner = f"{name}.{'*' if name in ('.datasets', '.experiments') else key.value}"
        # A longer key is rejected later. Truncating it keeps the regular expressions fast.
        pairs.append(
            (_as_text(key), _with_string_tags(value, inner[-limits.MOST_KEY_CHARACTERS :], level))
        )
    return yaml.MappingNode(MAP_TAG, pairs, node.start_mark)


def _as_text(node: yaml.ScalarNode) -> yaml.ScalarNode:
    return yaml.ScalarNode(TEXT_TAG, node.value, node.start_mark)


def _refuse_pasted_characters(node: yaml.ScalarNode) -> None:
    for pattern, problem in PASTED_CHARACTERS.items():
        is_meant = node.style and pattern != "\ufffd"
        if not is_meant and re.search(pattern, node.value):
            raise AmbiguousYamlError(node.start_mark, problem)


def _refuse_split_numbers(items: list[yaml.Node], *, surely: bool = False) -> None:
    """Within brackets, YAML would silently read 0,001 or 1,500 as two items."""
    pairs = [(a, b) for a, b in pairwise(items) if _is_digits(a) and _is_digits(b)]
    tight = [(a, b) for a, b in pairs if b.start_mark.index == a.end_mark.index + 1]
    for first, second in tight:
        if surely or len(tight) < len(pairs) or re.match(r"0\d", second.value):
            raise AmbiguousYamlError(
                first.start_mark,
                f"has {first.value},{second.value}, which could be one number or two. Write a "
                "number as 0.5 or 1500, and put a space after a comma between two",
            )


def _is_digits(node: yaml.Node) -> bool:
    is_bare = isinstance(node, yaml.ScalarNode) and not node.style
    return is_bare and bool(re.fullmatch(r"-?\d+([eE][-+]?\d+)?", node.value))
