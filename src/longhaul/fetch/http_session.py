"""requests' session, held to our rules on who may see a token or a password."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import requests
from requests import PreparedRequest, Response
from requests.auth import HTTPBasicAuth

from longhaul import __version__
from longhaul.fetch.addresses import Origin, login_in, origin
from longhaul.fetch.checksums import CHUNK_BYTES
from longhaul.fetch.http_replies import content_length
from longhaul.fetch.tokens import Token

# Zenodo refuses requests' own.
USER_AGENT = f"longhaul/{__version__}"
MOST_REDIRECTS = 20


class Session(requests.Session):
    """Left to itself at a redirect, requests would carry a token from http to https, let ~/.netrc
    replace it, and keep the first address's proxy despite no_proxy.
    """

    def __init__(self, token: Token | None) -> None:
        super().__init__()
        self.headers.update({"Accept-Encoding": "identity", "User-Agent": USER_AGENT})
        self.hooks["response"].append(_drop_redirect_body)
        self.max_redirects = MOST_REDIRECTS
        self._token, self._first_url = token, ""
        self._settings: dict[Origin | None, Mapping[str, Any]] = {}

    def fetch(self, url: str, headers: dict[str, str], timeouts_s: tuple[float, float]) -> Response:
        """The reply at the end of the redirects, with its body unread."""
        # requests prefers ~/.netrc to the address's password, and wants that in Latin-1.
        auth = HTTPBasicAuth(*login) if (login := login_in(url)) else None
        request = self.prepare_request(requests.Request("GET", url, headers, auth=auth))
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
        # Judged by the prepared address, since that is where the request goes.
        url = str(request.url)
        is_home = origin(url) == origin(self._first_url)
        if self._token and self._token.is_for(url):
            request.headers["Authorization"] = f"Bearer {self._token.secret}"
        elif login := login_in(url) or (is_home and login_in(self._first_url)):
            HTTPBasicAuth(*login)(request)

    def _settings_for(self, request: PreparedRequest) -> Mapping[str, Any]:
        """Remembered, since looking for proxies takes longer than a small file does."""
        url = str(request.url)
        if (host := origin(url)) not in self._settings:
            self._settings[host] = self.merge_environment_settings(url, {}, True, None, None)
        return self._settings[host]


def _drop_redirect_body(response: Response, **_: object) -> None:
    """requests would read it into memory. A short one is passed over, to keep the connection."""
    if response.is_redirect:
        length = content_length(response.headers)
        if length is not None and length <= CHUNK_BYTES:
            response.raw.drain_conn()
        response.close()


def _hide_secrets(record: logging.LogRecord) -> bool:
    """Takes queries, passwords and headers out of what urllib3 logs."""
    # After a malformed header it quotes the rest, cookies too, and again in a traceback.
    secrets = r"\?\S+|(?<=//)[^/\s]+@|, unparsed data: .*"
    record.msg, record.args = re.sub(secrets, "", record.getMessage()), ()
    record.exc_info = None
    return True


# For good, since a request that a stop has left behind may log after its download has ended.
for _name in ("connection", "connectionpool"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_hide_secrets)
