"""This module keeps a page from another site from using the server through a visitor's browser.

A server on loopback often has no token, so the browser of its own user is the way in. Three checks
close that way:

- A browser names the page's site in `Origin`, and that must be this server.
- A site can point its own name at this server's address, which is called DNS rebinding. `Host`
  then has that name. So a name must be one that the operator has listed. An address is always safe.
- A page may post a form to any site without asking first, but it must ask before it posts JSON.
  The server never agrees, and takes no form.
"""

import ipaddress
from contextlib import suppress
from http import HTTPStatus
from reprlib import repr as brief
from urllib.parse import urlsplit

from aiohttp import web

from gnnserve.config import Config
from gnnserve.errors import RequestError
from gnnserve.graph.naming import invalid
from gnnserve_client.wire.reasons import Reason

_JSON = "application/json"
# aiohttp reports this type for a request that names none, as those of Triton's client do.
_BINARY = "application/octet-stream"


def refusal(request: web.Request, config: Config) -> tuple[RequestError, HTTPStatus] | None:
    """Return why a request may come from another site's page, or None if it cannot."""
    host = request.headers.get("Host", "")
    # With TLS, the browser itself refuses a name that is not in the server's certificate.
    if host and not config.tls_cert and not _is_own_host(host, config):
        message = f"Host is {brief(host)}. To be called by that name, list it in --http-hosts"
        return RequestError(message, Reason.OTHER_SITE), HTTPStatus.FORBIDDEN
    origin = request.headers.get("Origin")
    if origin is not None and origin.lower() not in (
        f"http://{host}".lower(),
        f"https://{host}".lower(),
    ):
        message = f"a page from {brief(origin)} may not call this server"
        return RequestError(message, Reason.OTHER_SITE), HTTPStatus.FORBIDDEN
    is_kserve = request.path.startswith("/v2/")
    allowed = (_JSON, _BINARY) if is_kserve else (_JSON,)
    if request.method == "POST" and request.content_type not in allowed:
        return invalid(f"send the header Content-Type: {_JSON}"), HTTPStatus.UNSUPPORTED_MEDIA_TYPE
    return None


def _is_own_host(host: str, config: Config) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        if {name, "*"} & {"localhost", config.host.lower(), *config.http_hosts}:
            return True
        ipaddress.ip_address(name)
        return True
    return False
