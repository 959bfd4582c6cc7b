"""The manual's pages, and the code in them."""

import re

from tests.project import REPOSITORY

PAGE_PATTERNS = ("README.md", "config/README.md", "docs/*.md")


def pages_in(folder):
    paths = (path for pattern in PAGE_PATTERNS for path in sorted(folder.glob(pattern)))
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


PAGES = pages_in(REPOSITORY)


def blocks(page, language, pages=PAGES):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", pages[page], re.DOTALL | re.MULTILINE)
    return [text for kind, text in fenced if kind == language]


def named_files(text):
    """The blocks that a page introduces by a file's name."""
    return dict(re.findall(r"`(\w+\.(?:py|yaml))`[^`]*?:\n\n```\w+\n(.*?)```", text, re.DOTALL))
