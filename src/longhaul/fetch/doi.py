"""Resolves a Zenodo or Figshare DOI to a file's URL, through Pooch."""

import warnings
from types import SimpleNamespace

import requests
from pooch.downloaders import doi_to_repository

from longhaul.fetch import http_responses
from longhaul.fetch.addresses import doi_parts
from longhaul.fetch.http_session import USER_AGENT
from longhaul.fetch.mirrors import MirrorError, TransientError

MAX_NAMES_SHOWN = 10
_HINT = "Check the DOI, or give the file's https address."

# An unversioned DOI is treated like any unpinned URL: a later download must match the first.
warnings.filterwarnings("ignore", "The Figshare DOI", module="pooch")


def resolve(url: str, timeouts_s: tuple[float, float]) -> str:
    """Return the http(s) URL for doi:DOI/NAME. NAME is optional if the record has one file."""
    doi, name = doi_parts(url)
    found = SimpleNamespace(registry={})
    try:
        record = doi_to_repository(
            doi,
            headers={"User-Agent": USER_AGENT},
            hooks={"response": _raise_if_transient},
            stream=True,
            timeout=timeouts_s,
        )
        record.populate_registry(found)
        return str(record.download_url(_choose_file(name, sorted(found.registry))))
    except requests.HTTPError as error:
        answer = http_responses.status_text(getattr(error.response, "status_code", 0))
        raise MirrorError(f"looking up the DOI gave {answer}. {_HINT}") from None
    except (requests.JSONDecodeError, AttributeError, LookupError, TypeError):
        raise _no_record() from None
    except OSError as error:
        raise http_responses.request_error(error) from None
    except ValueError:
        raise _no_record() from None


def _raise_if_transient(response: requests.Response, **_: object) -> None:
    """Raise on a response such as 429 or 503, which Pooch would try to parse as a record."""
    if response.status_code >= 400:
        error = http_responses.status_error(response.status_code, response.headers, _HINT)
        if isinstance(error, TransientError):
            raise error


def _choose_file(name: str, names: list[str]) -> str:
    if name in names or (not name and len(names) == 1):
        return name or names[0]
    if not names:
        raise _no_record()
    shown = ", ".join(f"{each!r:.100}" for each in names[:MAX_NAMES_SHOWN])
    more = f" and {rest:,} more" if (rest := len(names[MAX_NAMES_SHOWN:])) else ""
    problem = "has no such file" if name else "has several files"
    raise MirrorError(f"the record {problem}. After the DOI, write / and one of {shown}{more}.")


def _no_record() -> MirrorError:
    return MirrorError(f"the DOI leads to no record with open files at Zenodo or Figshare. {_HINT}")
