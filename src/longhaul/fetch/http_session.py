"""A requests session that sends tokens and passwords only to the origin they are meant for."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import requests
from requests import PreparedRequest, Response
from requests.auth import HTTPBasicAuth
from requests.utils import get_netrc_auth

from longhaul import __version__
from longhaul.fetch.addresses import Origin, origin, url_credentials
from longhaul.fetch.checksums import CHUNK_BYTES
from longhaul.fetch.http_responses import content_length
from longhaul.fetch.tokens import Token

# Zenodo rejects requests' default User-Agent.
USER_AGENT = f"longhaul/{__version__}"
MAX_REDIRECTS = 20


class Session(requests.Session):
    """Overrides how requests handles credentials and proxies on a redirect.

    By default it would carry a token from http to https, let ~/.netrc replace the token, and keep
    the first URL's proxy despite no_proxy.
    """

    def __init__(self, token: Token | None) -> None:
        super().__init__()
        self.headers.update({"Accept-Encoding": "identity", "User-Agent": USER_AGENT})
        self.hooks["response"].append(_drop_redirect_body)
        self.max_redirects = MAX_REDIRECTS
        self._token, self._first_url = token, ""
        self._settings: dict[Origin | None, Mapping[str, Any]] = {}

    def fetch(self, url: str, headers: dict[str, str], timeouts_s: tuple[float, float]) -> Response:
        """GET `url`, follow redirects, and return the response with its body unread."""
        # requests would prefer ~/.netrc to the URL's password, and encode that password as Latin-1.
        auth = HTTPBasicAuth(*login) if (login := url_credentials(url)) else get_netrc_auth(url)
        # prepare_request would spend an eighth of a small file's time on merging empty settings.
        request = PreparedRequest()
        request.prepare(
            "GET",
            url,
            {**self.headers, **headers},
            auth=auth,
            cookies=self.cookies.copy(),
            hooks=self.hooks,
        )
        self._first_url = str(request.url)
        self._authorize(request)
        return self.send(request, timeout=timeouts_s, **self._settings_for(request))

    def rebuild_auth(self, prepared_request: PreparedRequest, response: Response) -> None:
        prepared_request.headers.pop("Authorization", None)
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]
        self._authorize(prepared_request)

    def rebuild_proxies(self, prepared_request: PreparedRequest, proxies: object) -> dict[str, str]:
        return dict(self._settings_for(prepared_request)["proxies"])

    def _authorize(self, request: PreparedRequest) -> None:
        # Use the prepared URL, since that is where the request really goes.
        url = str(request.url)
        is_same_origin = origin(url) == origin(self._first_url)
        if self._token and self._token.is_for(url):
            request.headers["Authorization"] = f"Bearer {self._token.secret}"
        elif login := url_credentials(url) or (is_same_origin and url_credentials(self._first_url)):
            HTTPBasicAuth(*login)(request)

    def _settings_for(self, request: PreparedRequest) -> Mapping[str, Any]:
        """Cached per origin: looking up proxies takes longer than downloading a small file."""
        url = str(request.url)
        if (host := origin(url)) not in self._settings:
            self._settings[host] = self.merge_environment_settings(url, {}, True, None, None)
        return self._settings[host]


def _drop_redirect_body(response: Response, **_: object) -> None:
    """Stop requests from loading the body. Drain a short one, to keep the connection."""
    if response.is_redirect:
        length = content_length(response.headers)
        if length is not None and length <= CHUNK_BYTES:
            response.raw.drain_conn()
        response.close()


def _hide_secrets(record: logging.LogRecord) -> bool:
    """Remove queries, passwords and headers from urllib3's log records."""
    # After a malformed header, urllib3 logs the remaining headers, with cookies, and a traceback.
    secrets = r"\?\S+|(?<=//)[^/\s]+@|, unparsed data: .*"
    record.msg, record.args = re.sub(secrets, "", record.getMessage()), ()
    record.exc_info = None
    return True


# Installed permanently: a request abandoned at a preemption may log after its download has ended.
for _name in ("connection", "connectionpool"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_hide_secrets)
