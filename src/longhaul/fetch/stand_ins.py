"""Files that come in place of data: web pages and Git LFS pointers."""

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


def refuse_stand_in(head: bytes, where: str) -> None:
    """Raise if `head`, the first bytes of the file that `where` names, are not data."""
    if fault := stand_in_fault(head):
        raise LonghaulError(f"{where}: {fault}")


def stand_in_fault(head: bytes) -> str | None:
    """What `head` is the start of and how to get the data instead; None if it may be data."""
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
