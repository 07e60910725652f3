"""This module turns a client's token and TLS settings into gRPC credentials and headers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from gnnserve_client._errors import AuthError, InvalidRequestError
from gnnserve_client.wire.addresses import is_loopback
from gnnserve_client.wire.security import (
    TOKEN_HEADER,
    TOKEN_SCHEME,
    StrPath,
    checked_token,
    read_authorities,
    read_identity,
)


@dataclass(frozen=True)
class Tls:
    """A `Tls` holds a client's TLS settings. The files that it names are in PEM form.

    Attributes:
        ca: This file holds the authority that signed the server's certificate. By default, the
            client trusts the public authorities.
        cert: This file holds the client's certificate for mutual TLS, and must come with `key`.
        key: This file holds the private key of `cert`.
        server_name: The server's certificate must be for this name. The default is the host in
            the client's address.
    """

    ca: StrPath | None = None
    cert: StrPath | None = None
    key: StrPath | None = field(default=None, repr=False)
    server_name: str | None = None


class Security:
    """This class holds the TLS settings for a client's channels, and the header for its token.

    The constructor raises InvalidRequestError if `tls` is of the wrong type. It raises AuthError if
    a certificate, a key or the token cannot be used, or if the token would leave this machine in
    clear text.
    """

    def __init__(
        self, addresses: Sequence[str], tls: Tls | bool, token: str | None, allow_insecure: bool
    ) -> None:
        if not isinstance(tls, Tls | bool):
            raise InvalidRequestError("tls must be True, False or a Tls, such as Tls(ca='ca.pem')")
        self.credentials: grpc.ChannelCredentials | None = None
        self.options: list[tuple[str, str]] = []
        if tls:
            settings = tls if isinstance(tls, Tls) else Tls()
            self.credentials = _credentials(settings)
            if settings.server_name:
                self.options.append(("grpc.ssl_target_name_override", settings.server_name))
        self.headers: tuple[tuple[str, str], ...] = ()
        if not token:
            return
        exposed = [address for address in addresses if not is_loopback(address)]
        if exposed and not tls and not allow_insecure:
            raise AuthError(
                f"a token would travel to {exposed[0]} in clear text. Use TLS, or on a network that"
                " you trust, allow_insecure_token=True (--allow-insecure-token)"
            )
        try:
            self.headers = ((TOKEN_HEADER, f"{TOKEN_SCHEME} {checked_token(token)}"),)
        except ValueError as wanted:
            raise AuthError(f"a token must be {wanted}") from None


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise AuthError("a client's certificate and its key must be given together")
    try:
        authorities = None if tls.ca is None else read_authorities(tls.ca)
        identity = () if tls.cert is None or tls.key is None else read_identity(tls.cert, tls.key)
    except ValueError as error:
        raise AuthError(str(error)) from None
    return grpc.ssl_channel_credentials(authorities, *identity)
