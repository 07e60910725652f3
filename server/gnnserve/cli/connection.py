"""This module defines the flags that tell a command where a server is and how to reach it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from gnnserve.cli.flags import Command, expand
from gnnserve.config import ADDRESS_VARIABLE, CLIENT_VARIABLES
from gnnserve.errors import ConfigError
from gnnserve_client import Tls
from gnnserve_client.wire.security import read_tokens

DEFAULT_ADDRESS = "127.0.0.1:50051"

Address = Annotated[
    str | None, typer.Argument(help="The server, in place of --address.", metavar="[ADDRESS]")
]
NodeType = Annotated[
    str | None, typer.Option(help="The nodes' type, if several have outputs.", metavar="TYPE")
]
EdgeType = Annotated[
    str | None,
    typer.Option(metavar="SOURCE,RELATION,TARGET", help="The relation alone may be enough."),
]


Model = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model, if not the default one.")
]
OutputName = Annotated[
    str | None,
    typer.Option("--output-name", metavar="NAME", help="The output, if the model has several."),
]


@dataclass(frozen=True)
class Connection:
    """A `Connection` holds the values of a command's connection flags."""

    address: str | None = None
    tls: Tls | bool = False
    token_file: Path | None = None
    allow_insecure_token: bool = False

    def client_options(self, address: str | None = None, *, writes: bool = False) -> dict[str, Any]:
        """Return the keyword arguments for a `Client` or an `AsyncClient`.

        Raises:
            ConfigError: A token file cannot be used.
        """
        return {
            "address": address or self.address or DEFAULT_ADDRESS,
            "tls": self.tls,
            "token": self.token(writes=writes),
            "allow_insecure_token": self.allow_insecure_token,
        }

    def token(self, *, writes: bool = False) -> str | None:
        """Return the token to send to the server, or None if there is none.

        The token comes from --token-file. Failing that, it comes from the environment variables
        that configure a server, such as GNNSERVE_READ_TOKEN, so that a server and its clients can
        share one environment. If both a read token and a write token are set, the read token is
        used, unless `writes` is true.

        Raises:
            ConfigError: A token file cannot be used.
        """
        variables = ["GNNSERVE_READ_TOKEN", "GNNSERVE_WRITE_TOKEN"]
        if writes:
            variables.reverse()
        try:
            if self.token_file:
                return read_tokens(self.token_file)[0]
            for variable in variables:
                if token := os.environ.get(variable):
                    return token
                if file := os.environ.get(f"{variable}_FILE"):
                    return read_tokens(file)[0]
        except ValueError as error:
            raise ConfigError(str(error)) from None
        return None


def _option(name: str, help: str) -> Any:
    variable = ADDRESS_VARIABLE if name == "address" else CLIENT_VARIABLES.get(name)
    flag = "--" + name.replace("_", "-")
    return typer.Option(flag, help=help, envvar=variable, rich_help_panel="Connection")


def _connection(
    address: Annotated[
        str | None, _option("address", f"The server. Default: {DEFAULT_ADDRESS}.")
    ] = None,
    tls: Annotated[bool, _option("tls", "Use TLS, as the next four imply.")] = False,
    tls_ca: Annotated[
        Path | None, _option("tls_ca", "What signed the server's certificate, if not a public CA.")
    ] = None,
    tls_cert: Annotated[
        Path | None, _option("tls_cert", "This client's certificate, for mutual TLS.")
    ] = None,
    tls_key: Annotated[Path | None, _option("tls_key", "The private key of --tls-cert.")] = None,
    tls_server_name: Annotated[
        str | None, _option("tls_server_name", "The name in the server's certificate.")
    ] = None,
    token_file: Annotated[
        Path | None,
        _option(
            "token_file",
            "Holds the token. Default: a server's own variables, such as GNNSERVE_READ_TOKEN.",
        ),
    ] = None,
    allow_insecure_token: Annotated[
        bool, _option("allow_insecure_token", "Send the token beyond loopback without TLS.")
    ] = False,
) -> Connection:
    """Make a `Connection` from the values of the connection flags.

    Each parameter of this function becomes a flag of every command that uses `with_connection`.
    """
    tls_settings = Tls(tls_ca, tls_cert, tls_key, tls_server_name)
    if tls_settings == Tls():
        return Connection(address, tls, token_file, allow_insecure_token)
    return Connection(address, tls_settings, token_file, allow_insecure_token)


# This decorator replaces a command's `connection` parameter with the connection flags.
with_connection: Callable[[Command], Command] = expand("connection", _connection)
