"""Detects HTML pages and Git LFS pointers that were downloaded in place of the data."""

import codecs
import re

from longhaul.errors import LonghaulError

# How much of a file's start to pass as `head`.
HEAD_BYTES = 8192

_PAGE = re.compile(
    r"(?>\s|<!--.*?-->|<\?xml.*?\?>)*+<(?:!doctype\s+html|html|head|body|script|title)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
_POINTER = re.compile(r"(?>\s|#[^\n]*\n)*+version https://git-lfs\.github\.com/spec/v\d+\s")


def reject_placeholder(head: bytes, where: str) -> None:
    """Raise if `head`, a file's first bytes, is an HTML page or an LFS pointer."""
    if problem := placeholder_problem(head):
        raise LonghaulError(f"{where}: {problem}")


def placeholder_problem(head: bytes) -> str | None:
    """If `head` is an HTML page or an LFS pointer, say so and how to get the data. Else None."""
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head[:HEAD_BYTES].decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    if _PAGE.match(text):
        return (
            "this is an HTML page, not data; most likely a preview, login or error page. "
            "Use the direct link to the file (behind the page's Download or Raw button), "
            "with token_env if it needs a login."
        )
    if _POINTER.match(text):
        return (
            "this is a Git LFS pointer, not the data that it points to. "
            "In a clone, run `git lfs pull`; on the web, use the link behind the Download button "
            "(on GitHub, https://media.githubusercontent.com/media/OWNER/REPO/BRANCH/PATH)."
        )
    return None
