"""A plain HTTP client that parses JSON strictly, as a browser does."""

import http.client
import json
from contextlib import closing
from typing import Any, NamedTuple

from tests.waiting import PATIENCE_SECONDS


class Reply(NamedTuple):
    status: int
    body: Any
    headers: Any


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def _as_javascript_would(text):
    assert abs(int(text)) < 2**53, f"JavaScript would round {text}"
    return int(text)


def send(served, path, body=None, headers=None, tls=None):
    """POST `body`, which is bytes or a document, or GET if it is None."""
    options = {"timeout": PATIENCE_SECONDS} | ({"context": tls} if tls else {})
    kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    with closing(kind(served.http_address, **options)) as connection:
        all_headers = {"Content-Type": "application/json"} | (headers or {})
        connection.request("GET" if body is None else "POST", path, data, all_headers)
        response = connection.getresponse()
        content = response.read()
    if response.headers.get_content_type() == "application/json":
        content = json.loads(content, parse_constant=_refuse, parse_int=_as_javascript_would)
    return Reply(response.status, content, response.headers)


def call(served, name, **fields):
    status, body, _ = send(served, f"/v1/{name}", fields)
    assert status == 200, body
    return body
