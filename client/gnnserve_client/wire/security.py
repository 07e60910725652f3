"""This module reads tokens and certificates, and checks them before gRPC sees them.

gRPC handles bad input poorly in two ways. It accepts any bytes as a certificate, and fails later
without giving a cause. And if it cannot send a header, it quotes the header in its error, which
would reveal a malformed token. The functions here raise ValueError for a bad token or file, with a
message that never holds a secret.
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

# A token travels in a header, and gRPC may refuse headers that are over 8 KB. Whether it does so is
# random, so tokens are kept well below that size.
_MAX_TOKEN_LENGTH = 4096

# gRPC can sign a handshake only with these kinds of key. Each kind is recognised by an object
# identifier in the key's binary (DER) encoding.
_USABLE_KEYS = {
    "RSA": bytes.fromhex("2a864886f70d010101"),
    "P-256": bytes.fromhex("2a8648ce3d030107"),
    "P-384": bytes.fromhex("06052b81040022"),
}


def checked_token(token: Any) -> str:
    """Return a token without the white space around it, such as a file's last newline.

    Raises:
        ValueError: The token is not valid. The message completes the phrase "a token must be".
    """
    pattern = rf"[!-~]{{1,{_MAX_TOKEN_LENGTH}}}"
    if not isinstance(token, str) or not re.fullmatch(pattern, token.strip()):
        raise ValueError(f"1 to {_MAX_TOKEN_LENGTH:,} printable ASCII characters, with no space")
    return token.strip()


def read_tokens(path: StrPath) -> list[str]:
    """Return the tokens in a file, one from each line. A client sends only the first token."""
    # If the file cannot be read, the error says "the token file" in place of the path. The user may
    # have passed the token itself as the path by mistake, and it must not be printed.
    saved = _read(path, "the token file")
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
    """Return the contents of a file of PEM certificates, after checking that they can be loaded."""
    certificates = _read(path)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ValueError(f"{path} is not a certificate in PEM form") from None
    return certificates


def read_identity(cert: StrPath, key: StrPath) -> tuple[bytes, bytes]:
    """Check that a private key and a certificate chain are usable, and return (key, chain).

    That is the order in which gRPC takes them.
    """

    def refuse_password() -> NoReturn:
        raise ValueError(f"{key} is encrypted, and gRPC needs a key with no password")

    key_pem = _read(key)
    chain_pem = read_authorities(cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError:
        raise ValueError(f"{key} is not the private key of {cert}, in PEM form") from None
    blocks = re.findall(rb"PRIVATE KEY-----([\w\s+/=]+)-----END", key_pem)
    der = b"".join(map(base64.b64decode, blocks))
    has_usable_identifier = any(identifier in der for identifier in _USABLE_KEYS.values())
    # An RSA key in the older PKCS #1 form has no identifier, and is recognised by its first line.
    if not has_usable_identifier and b"BEGIN RSA" not in key_pem:
        raise ValueError(f"gRPC cannot use the kind of key in {key}: use RSA, P-256 or P-384")
    return key_pem, chain_pem


def _read(path: StrPath, name: str = "") -> bytes:
    """Return a file's contents. If `name` is given, an error shows it in place of the path."""
    if not isinstance(path, str | PathLike) or "-----BEGIN" in str(path):
        raise ValueError("a key, a certificate or a token file must be given as a path")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {name or path}: {error.strerror}") from None
