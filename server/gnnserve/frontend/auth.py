"""Who may call: TLS for the connection, and a token for each RPC."""

import hashlib
import hmac
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import grpc

from gnnserve.config import Config
from gnnserve.errors import ConfigError, RequestError
from gnnserve_client.wire.addresses import is_loopback, join_address
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.security import (
    TOKEN_HEADER,
    TOKEN_SCHEME,
    read_authorities,
    read_identity,
    read_tokens,
)

log = logging.getLogger("gnnserve")

Headers = Iterable[tuple[str, str | bytes]]


class _Secrets(NamedTuple):
    """What a server's token files and certificate files held when they were last read."""

    readers: list[bytes]  # the digests of the read tokens
    writers: list[bytes]
    tls: "grpc.ServerCertificateConfiguration | None"


class Auth:
    def __init__(self, config: Config) -> None:
        """Raises ConfigError if a file cannot be used."""
        self._config = config
        self._secrets = secrets = _read_secrets(config)
        self._tls_in_use = secrets.tls
        self.credentials = None
        if secrets.tls:
            self.credentials = grpc.dynamic_ssl_server_credentials(
                secrets.tls,
                self._newer_tls,  # type: ignore[arg-type]  # The stubs leave out None.
                bool(config.tls_client_ca),
            )
        local = is_loopback(join_address(config.host, config.port), listening=True)
        self._writes_are_open = config.allow_anonymous_writes or (
            local and not secrets.readers and not secrets.writers
        )

    def reload(self) -> None:
        """Read the files again, on any thread. Open connections keep their certificates.

        A pipe can be read only once, and a key may be deleted on purpose once it has been read. So
        a secret whose file is not there to be read again stays as it was.

        Raises:
            ConfigError: A file cannot be used. Nothing has then changed.
        """
        self._secrets = _read_secrets(self._config, self._secrets)

    def refusal(self, headers: Headers, *, writes: bool) -> RequestError | None:
        """Whoever may write may read. Without a read token, anyone may."""
        readers, writers, _ = self._secrets
        if not readers and not writes:
            return None
        scheme, _space, token = str(dict(headers).get(TOKEN_HEADER, "")).partition(" ")
        given = _digest(token.strip() if scheme.lower() == TOKEN_SCHEME.lower() else "")
        reader, writer = _is_among(given, readers), _is_among(given, writers)
        if not (reader or writer) and (readers or writers):
            return RequestError("the token is missing or wrong", Reason.BAD_TOKEN)
        if writer or not writes or self._writes_are_open:
            return None
        advice = "this needs the write token"
        if not writers:
            advice += ": start the server with GNNSERVE_WRITE_TOKEN, or --allow-anonymous-writes"
        return RequestError(advice, Reason.WRITE_DENIED)

    def warn_if_exposed(self, address: str) -> None:
        if is_loopback(address, listening=True):
            return
        readers, writers, _ = self._secrets
        if not readers and not self._config.tls_client_ca:
            log.warning("Anyone who can reach %s may read: set GNNSERVE_READ_TOKEN", address)
        if self._writes_are_open:
            log.warning("Anyone who may read from %s may also write and reload", address)
        if (readers or writers) and not self.credentials:
            log.warning("Tokens reach %s in clear text: set --tls-cert and --tls-key", address)

    def _newer_tls(self) -> "grpc.ServerCertificateConfiguration | None":
        """gRPC asks this before each handshake. None tells it to keep what it has."""
        if (tls := self._secrets.tls) is self._tls_in_use:
            return None
        self._tls_in_use = tls
        return tls


def _read_secrets(config: Config, old: _Secrets | None = None) -> _Secrets:
    try:
        if old and _cannot_be_read_again(config.tls_cert, config.tls_key, config.tls_client_ca):
            tls = old.tls
        else:
            tls = _read_tls(config)
        if old and _cannot_be_read_again(config.read_token_file):
            readers = old.readers
        else:
            readers = _digests_of(config.read_token, config.read_token_file)
        if old and _cannot_be_read_again(config.write_token_file):
            writers = old.writers
        else:
            writers = _digests_of(config.write_token, config.write_token_file)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    return _Secrets(readers, writers, tls)


def _cannot_be_read_again(*files: Path | None) -> bool:
    gone = [file for file in files if file and not os.path.isfile(file)]  # noqa: PTH113
    for file in gone:
        log.warning("%s is gone or is not a plain file, so what it held stays in use", file)
    return bool(gone)


def _read_tls(config: Config) -> "grpc.ServerCertificateConfiguration | None":
    if not (config.tls_cert and config.tls_key):
        return None
    identity = read_identity(config.tls_cert, config.tls_key)
    clients = read_authorities(config.tls_client_ca) if config.tls_client_ca else None
    return grpc.ssl_server_certificate_configuration([identity], clients)


def _digests_of(token: str | None, file: Path | None) -> list[bytes]:
    tokens = read_tokens(file) if file else [token]
    return [_digest(each) for each in tokens if each]


def _is_among(given: bytes, digests: list[bytes]) -> bool:
    """It compares them all, so that its time does not tell which one matched."""
    return sum(hmac.compare_digest(given, each) for each in digests) > 0


def _digest(token: str) -> bytes:
    """Digests have one length, so comparing them does not give away a token's."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
