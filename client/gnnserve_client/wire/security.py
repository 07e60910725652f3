"""Tokens and certificates, checked before gRPC sees them.

gRPC takes any bytes as a certificate and fails later without a cause, and it quotes a header that
it cannot send. What is wrong here raises ValueError, whose message never holds a secret.
"""

import base64
import re
import ssl
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

StrPath: TypeAlias = str | PathLike[str]

TOKEN_HEADER = "authorization"
TOKEN_SCHEME = "Bearer"

_MAX_TOKEN_LENGTH = 4096  # gRPC refuses headers over 8 KB at random

# The keys that gRPC can sign a handshake with, by the identifier in their DER: RSA, P-256, P-384.
_USABLE_KEYS = list(
    map(bytes.fromhex, ["2a864886f70d010101", "2a8648ce3d030107", "06052b81040022"])
)


def checked_token(token: Any) -> str:
    """A token without the white space around it, such as a file's last newline."""
    if not isinstance(token, str) or not re.fullmatch(
        rf"[!-~]{{1,{_MAX_TOKEN_LENGTH}}}", token.strip()
    ):
        raise ValueError(f"1 to {_MAX_TOKEN_LENGTH:,} printable ASCII characters, with no space")
    return token.strip()


def read_tokens(path: StrPath) -> list[str]:
    """The tokens in a file, which has one on each line. A client sends the first."""
    saved = _read(path, "the token file")  # its name may be a token, given by mistake
    encoding = "utf-16" if saved[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    tokens = []
    for number, line in enumerate(saved.decode(encoding, "replace").splitlines(), 1):
        try:
            if line.strip():
                tokens.append(checked_token(line))
        except ValueError as wanted:
            raise ValueError(f"line {number} of {path} must hold one token: {wanted}") from None
    if not tokens:
        raise ValueError(f"{path} must hold one token or more, and is empty")
    return tokens


def read_authorities(path: StrPath) -> bytes:
    """The PEM certificates in a file."""
    certificates = _read(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ValueError(f"{path} is not a certificate in PEM form") from None
    return certificates


def read_identity(cert: StrPath, key: StrPath) -> tuple[bytes, bytes]:
    """A private key and its chain of certificates, in the order that gRPC takes them."""

    def refuse_password() -> NoReturn:
        raise ValueError(f"{key} is encrypted, and gRPC needs a key with no password")

    identity = _read(key), read_authorities(cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError:
        raise ValueError(f"{key} is not the private key of {cert}, in PEM form") from None
    blocks = re.findall(rb"PRIVATE KEY-----([\w\s+/=]+)-----END", identity[0])
    der = b"".join(map(base64.b64decode, blocks))
    if b"BEGIN RSA" not in identity[0] and not any(kind in der for kind in _USABLE_KEYS):
        raise ValueError(f"gRPC cannot use the kind of key in {key}: use RSA, P-256 or P-384")
    return identity


def _read(path: StrPath, name: str = "") -> bytes:
    if not isinstance(path, str | PathLike) or "-----BEGIN" in str(path):
        raise ValueError("a key, a certificate or a token file must be given as a path")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {name or path}: {error.strerror}") from None
