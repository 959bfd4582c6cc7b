"""A bearer token, and the one origin that it may be sent to."""

import os
import re
from dataclasses import dataclass, field

from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import Origin, origin


@dataclass(frozen=True)
class Token:
    variable: str
    origin: Origin | None
    secret: str = field(repr=False)

    def is_for(self, url: str) -> bool:
        return self.origin is not None and origin(url) == self.origin


def read_token(variable: str, first_url: str, label: str) -> Token:
    # The value is not shown in the error, since it is probably the token itself.
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
        raise LonghaulError(
            f"{label}: token_env must be the name of an environment variable, such as DATA_TOKEN."
        )
    # A token that was read from a file often ends in a newline.
    secret = os.environ.get(variable, "").strip()
    if not secret:
        raise LonghaulError(
            f"{label}: token_env names the environment variable {variable}, which is not set "
            f"or is empty. Run `export {variable}=<your token>` first."
        )
    if not re.fullmatch(r"[!-~]+", secret):
        raise LonghaulError(
            f"{label}: the token in {variable} holds a space, a control character or non-ASCII "
            'text. Set the variable to the token alone, without "Bearer".'
        )
    return Token(variable, origin(first_url), secret)


def login_hint(token: Token | None, url: str) -> str:
    """Return the advice for a 401 or 403 from `url`."""
    if token is None:
        return "If the file needs a login, set token_env to the name of a variable with your token."
    if token.is_for(url):
        return f"Check that the token in {token.variable} (token_env) is valid for this file."
    return "The token of token_env goes only to the first url's scheme, host and port, not here."
