"""The placeholders, such as {model}, that a shell stage's command may use."""

import re
from collections.abc import Iterable

_NAME = r"[A-Za-z_][A-Za-z0-9_]*(?:\.[A-Za-z0-9_][A-Za-z0-9_-]*)*"
# {{name}} is a literal {name}. ${NAME}, {a,b} and {print $1} are left for the shell or awk.
PLACEHOLDER = re.compile(rf"\{{(?P<kept>\{{{_NAME}\}})\}}|(?<![$\\])\{{(?P<name>{_NAME})\}}")

CODE, FOLDER = "code", "folder"
CHECKPOINTS, DEADLINE, THREADS = "checkpoints", "deadline", "threads"
SHARDS = "shards"
# These are followed by a dot and a name.
PARAMS, FILES, UNPACKED, STAGES = "params", "files", "unpacked", "stages"
# Placeholders for one output file of the `train` or `infer` stage.
OF_TRAINING = {"model": "model.pt", "history": "history.csv"}
OF_INFERENCE = {"predictions": "predictions.h5", "metrics": "metrics.json"}


def named_in(texts: Iterable[str]) -> list[str]:
    """The placeholders' names, each once."""
    names = (match["name"] for text in texts for match in PLACEHOLDER.finditer(text))
    return list(dict.fromkeys(filter(None, names)))
