"""This module decides who may call, with TLS for a connection and a token for each RPC."""

import hashlib
import hmac
import logging
import os
import ssl
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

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


class Access(Enum):
    """An `Access` says what a call does, and so which token it needs."""

    READ = auto()  # The call gets the model's answers.
    SEE_GRAPH = auto()  # The call gets features or edges. Only --share-graph lets a reader do so.
    WRITE = auto()


class _Tls(NamedTuple):
    """A `_Tls` holds the same certificates in the form that each protocol takes."""

    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext


class _Secrets(NamedTuple):
    """A `_Secrets` holds a server's tokens and certificates, as they were last read.

    `readers` holds the digests of the read tokens, and `writers` those of the write tokens.
    """

    readers: list[bytes]
    writers: list[bytes]
    tls: _Tls | None


class Auth:
    """An `Auth` provides the server's TLS credentials, and checks the token of each RPC."""

    def __init__(self, config: Config) -> None:
        """Read the tokens and the certificates. Raise ConfigError if a file cannot be used."""
        secrets = _read_secrets(config)
        self._config = config
        self._secrets = secrets
        self._tls_in_use = secrets.tls
        self.credentials = None
        if secrets.tls:
            # gRPC's type stubs do not say that the callback may return None.
            self.credentials = grpc.dynamic_ssl_server_credentials(
                secrets.tls.for_grpc,
                self._newer_tls,  # type: ignore[arg-type]
                bool(config.tls_client_ca),
            )
        local = is_loopback(join_address(config.host, config.port), listening=True)
        self._writes_are_open = config.allow_anonymous_writes or (
            local and not secrets.readers and not secrets.writers
        )

    def reload(self) -> None:
        """Read the token and certificate files again. Any thread may call this method.

        Open connections keep their certificates. If a file is gone or is not a plain file, the
        secret that was read from it earlier stays in use. This allows for a pipe, which can be read
        only once, and for a key file that is deleted on purpose after the server has started.

        Raises:
            ConfigError: A file cannot be used. Nothing has then changed.
        """
        self._secrets = _read_secrets(self._config, self._secrets)

    def http_tls(self) -> ssl.SSLContext | None:
        """Return the TLS settings for HTTP. Each handshake switches to the newest certificates."""
        if not self._secrets.tls:
            return None

        def use_newest(connection: Any, server_name: str | None, context: object) -> None:
            assert self._secrets.tls
            connection.context = self._secrets.tls.for_http

        first = self._secrets.tls.for_http
        first.sni_callback = use_newest
        return first

    def refusal(self, headers: Headers, access: Access) -> RequestError | None:
        """Return the error with which to refuse an RPC, or None if its token allows it.

        A write token also allows reading. If the server has no read token, anyone may read.
        """
        readers, writers, _ = self._secrets
        is_private = access is Access.SEE_GRAPH and not self._config.share_graph
        writes = access is Access.WRITE or is_private
        if not readers and not writes:
            return None
        scheme, _space, token = str(dict(headers).get(TOKEN_HEADER, "")).partition(" ")
        if scheme.lower() != TOKEN_SCHEME.lower():
            token = ""
        given = _digest(token.strip())
        is_reader = _is_among(given, readers)
        is_writer = _is_among(given, writers)
        if not (is_reader or is_writer) and (readers or writers):
            return RequestError("the token is missing or wrong", Reason.BAD_TOKEN)
        if is_writer or not writes or self._writes_are_open:
            return None
        advice = "this needs the write token"
        if not writers:
            advice += ": start the server with GNNSERVE_WRITE_TOKEN, or --allow-anonymous-writes"
        if is_private:
            advice += ". To show the graph to readers too, start the server with --share-graph"
        return RequestError(advice, Reason.WRITE_DENIED)

    def warn_if_exposed(self, address: str) -> None:
        """Log a warning for each protection that is missing, unless the address is loopback."""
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
        """Return the certificates if they were reloaded, or None to have gRPC keep its own.

        gRPC calls this method before each handshake.
        """
        tls = self._secrets.tls
        if tls is self._tls_in_use:
            return None
        self._tls_in_use = tls
        return tls.for_grpc if tls else None


def _read_secrets(config: Config, old: _Secrets | None = None) -> _Secrets:
    """Read the secrets, keeping the `old` ones whose files cannot be read again.

    Raises:
        ConfigError: A file cannot be used.
    """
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
    """Return whether any of the files is gone or is not a plain file. Log a warning for each."""
    gone = [file for file in files if file and not os.path.isfile(file)]  # noqa: PTH113
    for file in gone:
        log.warning("%s is gone or is not a plain file, so what it held stays in use", file)
    return bool(gone)


def _read_tls(config: Config) -> _Tls | None:
    if not (config.tls_cert and config.tls_key):
        return None
    identity = read_identity(config.tls_cert, config.tls_key)
    clients = read_authorities(config.tls_client_ca) if config.tls_client_ca else None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if config.http_port is not None:
        # A resumed session would skip the check of a client whose authority has been withdrawn.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        try:
            context.load_cert_chain(config.tls_cert, config.tls_key)
            if clients:
                context.load_verify_locations(config.tls_client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise ValueError(f"HTTP cannot use {config.tls_cert}: {error}") from None
    return _Tls(grpc.ssl_server_certificate_configuration([identity], clients), context)


def _digests_of(token: str | None, file: Path | None) -> list[bytes]:
    tokens = read_tokens(file) if file else [token]
    return [_digest(text) for text in tokens if text]


def _is_among(given: bytes, digests: list[bytes]) -> bool:
    """Return whether `given` is one of the digests.

    Every digest is compared, so that the time taken does not reveal which one matched.
    """
    return sum(hmac.compare_digest(given, digest) for digest in digests) > 0


def _digest(token: str) -> bytes:
    """Hash a token. All digests are equally long, so comparing them hides a token's length."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
