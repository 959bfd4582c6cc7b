"""Finding where a file of a Zenodo or Figshare record is served. Pooch asks their APIs."""

import warnings
from types import SimpleNamespace

import requests
from pooch.downloaders import doi_to_repository

from longhaul.fetch import http_replies as replies
from longhaul.fetch.addresses import doi_parts
from longhaul.fetch.http_session import USER_AGENT
from longhaul.fetch.mirrors import MirrorError, TransientError

MOST_NAMES_SHOWN = 10
_CURE = "Check the DOI, or give the file's https address."

# A DOI with no version is like any unpinned address: a later download must match the first.
warnings.filterwarnings("ignore", "The Figshare DOI", module="pooch")


def resolve(url: str, timeouts_s: tuple[float, float]) -> str:
    """The http(s) address for doi:DOI/NAME. The name of a record's only file may be left out."""
    doi, name = doi_parts(url)
    found = SimpleNamespace(registry={})
    try:
        record = doi_to_repository(
            doi,
            headers={"User-Agent": USER_AGENT},
            hooks={"response": _raise_if_busy},
            stream=True,
            timeout=timeouts_s,
        )
        record.populate_registry(found)
        return str(record.download_url(_chosen(name, sorted(found.registry))))
    except requests.HTTPError as error:
        answer = replies.status_text(getattr(error.response, "status_code", 0))
        raise MirrorError(f"looking up the DOI gave {answer}. {_CURE}") from None
    except (requests.JSONDecodeError, AttributeError, LookupError, TypeError):
        raise _no_record() from None
    except OSError as error:
        raise replies.request_error(error) from None
    except ValueError:
        raise _no_record() from None


def _raise_if_busy(response: requests.Response, **_: object) -> None:
    """Pooch would read such an answer as a record."""
    if response.status_code >= 400:
        error = replies.status_error(response.status_code, response.headers, _CURE)
        if isinstance(error, TransientError):
            raise error


def _chosen(name: str, names: list[str]) -> str:
    if name in names or (not name and len(names) == 1):
        return name or names[0]
    if not names:
        raise _no_record()
    shown = ", ".join(f"{each!r:.100}" for each in names[:MOST_NAMES_SHOWN])
    more = f" and {rest:,} more" if (rest := len(names[MOST_NAMES_SHOWN:])) else ""
    fault = "has no such file" if name else "has several files"
    raise MirrorError(f"the record {fault}. After the DOI, write / and one of {shown}{more}.")


def _no_record() -> MirrorError:
    return MirrorError(f"the DOI leads to no record with open files at Zenodo or Figshare. {_CURE}")
