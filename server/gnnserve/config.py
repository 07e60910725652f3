"""This module declares every server setting once.

The flags, the environment variables and the keywords of `serve` are all derived from `Config`.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gnnserve.errors import ConfigError
from gnnserve.settings import (
    flag,
    integer,
    matching,
    one_of,
    parse_setting,
    path,
    require_known,
    seconds,
    setting,
    settings_of,
    size,
    switch,
)
from gnnserve.sizes import GIB, KIB, MIB
from gnnserve_client.wire import DEFAULT_MODEL
from gnnserve_client.wire.security import checked_token

ENV_PREFIX = "GNNSERVE_"
ADDRESS_VARIABLE = "GNNSERVE_ADDRESS"
# The commands that call a server read these variables. A server ignores them.
CLIENT_VARIABLES = {
    name: f"GNNSERVE_CLIENT_{name.upper()}"
    for name in ("tls", "tls_ca", "tls_cert", "tls_key", "tls_server_name", "allow_insecure_token")
}

# In each pair, the first setting may be given only if the second is given too.
_NEEDS = [("tls_cert", "tls_key"), ("tls_key", "tls_cert"), ("tls_client_ca", "tls_cert")]


def _fanout(value: Any) -> tuple[int, ...] | None:
    """Parse --fanout, such as "15,10", into the number of neighbours to sample at each hop.

    A count of -1 keeps all neighbours. If every count is -1, nothing is sampled, so return None.
    """
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    words = [str(item).strip() for item in items]
    if not words or not all(re.fullmatch(r"-1|[1-9]\d{0,8}", word) for word in words):
        raise ValueError("a count of neighbours for each hop, such as 15,10, where -1 means all")
    counts = tuple(map(int, items))
    return counts if max(counts) > 0 else None


def _host_names(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    parse = matching(r"\*|[\w.-]+", "host names with no port, such as gnn.internal,gnnserve")
    return tuple(parse(str(item).strip().lower()) for item in items)


def _models(value: Any) -> tuple[tuple[str, Path], ...]:
    """Parse a dict of bundles by name, or NAME=BUNDLE as a list or with commas between them."""
    wanted = (
        f"NAME=BUNDLE, with a NAME of letters, digits, _, . and - that is not {DEFAULT_MODEL!r}"
    )
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        pairs = [(name.strip(), it) for name, _, it in (str(item).partition("=") for item in items)]
    for name, bundle in pairs:
        is_name = isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII)
        if not is_name or name == DEFAULT_MODEL or not isinstance(bundle, str | Path) or not bundle:
            raise ValueError(wanted)
    if len(dict(pairs)) < len(pairs):
        raise ValueError("NAME=BUNDLE with another NAME each time")
    return tuple((name, path(bundle).expanduser()) for name, bundle in pairs)


def _audit_share(value: Any) -> float:
    with suppress(TypeError, ValueError):
        if not isinstance(value, bool) and 0 <= float(value) <= 0.5:
            return float(value)
    raise ValueError("a number from 0 to 0.5, such as 0.01")


def _database(value: Any) -> str:
    """Check a PostgreSQL URL strictly.

    The check keeps the password out of error messages. If a password has an unescaped "@", for
    example, libpq takes the rest of the password for a host name, and quotes that name in an error.
    """
    host = r"(\[[\w:.%]+\]|[\w.%-]*)(:\d+)?"
    parse = matching(
        rf"postgres(ql)?://([^@/?\0]*@)?{host}(,{host})*(/[^@?\0]*)?(\?[^@\0]*)?",
        "postgresql://USER:PASSWORD@HOST:PORT/NAME, with any @, / or ? in a part %-escaped",
    )
    # White space is stripped from the URL, because a value that was read from a file, such as a
    # Kubernetes secret, often ends in a newline.
    return parse(str(value).strip())


def _secret() -> str | None:
    """Declare a token setting, whose value is never shown.

    A token has no flag, because other users of a machine can read a process's command line.
    """
    return field(default=None, repr=False, metadata={"parse": checked_token})


def _file(help: str) -> Path | None:
    return setting(None, path, "FILE", help)


@dataclass(frozen=True)
class Config:
    """A `Config` holds a server's settings. Make one with `parse`, which checks them."""

    host: str = setting(
        "127.0.0.1",
        matching(r"[\w.:%-]+", "a host name or an IP address"),
        "HOST",
        "The address to listen on, for gRPC, HTTP and metrics.",
    )
    port: int = setting(50051, integer(0, 65535), "PORT", "The gRPC port. 0 picks a free one.")
    metrics_port: int = setting(
        9551, integer(0, 65535), "PORT", "The Prometheus port. 0 picks a free one."
    )
    http_port: int | None = setting(
        None,
        integer(0, 65535),
        "PORT",
        "Also serve HTTP with JSON, and the console, on this port. 0 picks a free one.",
    )
    http_hosts: tuple[str, ...] = setting(
        (),
        _host_names,
        "NAME,NAME",
        "The names by which HTTP may be called, besides localhost and IP addresses. * allows all.",
    )
    models: tuple[tuple[str, Path], ...] = setting(
        (),
        _models,
        "NAME=BUNDLE",
        "Also serve this bundle's model on the same graph, under this name. Repeatable.",
        repeats_as="--model",
    )
    device: str = setting(
        "auto",
        matching(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N"),
        "NAME",
        "Where the model runs: cpu, cuda, cuda:N, or auto for a GPU if there is one.",
    )
    plan: str = setting(
        "auto",
        one_of("auto", "layered", "subgraph", "whole"),
        "NAME",
        "How answers are computed: auto, layered, subgraph or whole. An inexact one is refused.",
    )
    compile: bool = setting(
        True, switch, "", "Run the model's recorded operations on just the rows that need them."
    )
    answer_cache: bool = setting(True, switch, "", "Keep each node's answer once computed.")
    cached_loader: bool = setting(
        True, switch, "", "Let the subgraph plan keep the results of its costliest neighbourhoods."
    )
    cache_size: int = setting(
        256 * MIB, size(0), "SIZE", "The most memory that the cached loader keeps."
    )
    fanout: tuple[int, ...] | None = setting(
        None, _fanout, "N,N", "Sample this many neighbours at each hop. Answers become approximate."
    )
    seed: int = setting(0, integer(0), "N", "Which sample --fanout draws.")
    memory: int | None = setting(
        None,
        size(1),
        "SIZE",
        "The most that features, layer state and answers may take, on the host and on a GPU each."
        " The rest goes in mapped files. Default: half of what is free.",
    )
    state_dir: Path | None = setting(
        None,
        path,
        "DIR",
        "A folder for the update log, snapshots and the layer state. Without it or --database,"
        " the graph is read-only.",
    )
    database: str | None = setting(
        None,
        _database,
        "URL",
        "Keep the update log in PostgreSQL, for replicas to share. The password may be PGPASSWORD.",
        shown=False,
    )
    compact_after: int = setting(
        50_000,
        integer(1),
        "N",
        "Fold this many changes into a checkpoint, which bounds a restart from --state-dir.",
    )
    audit_share: float = setting(
        0.01,
        _audit_share,
        "SHARE",
        "The share of the model's time that goes to checking answers against plain PyG. 0 is none.",
    )
    allow_nan: bool = setting(
        False, switch, "", "Accept NaN in a change, even where the packed attribute has none."
    )
    tf32: bool = setting(False, switch, "", "Let a GPU multiply in TF32: faster, and not exact.")
    batch_memory: int | None = setting(
        None,
        size(KIB),
        "SIZE",
        "The most memory that one batch may use. Default: half of what then remains free.",
    )
    threads: int | None = setting(
        None,
        integer(1, 4096),
        "N",
        "CPU threads for the model. Default: the cores that the process may use.",
    )
    max_ids_per_call: int = setting(65_536, integer(1, 2**31 - 1), "N", "The most ids in one RPC.")
    max_message_size: int = setting(
        64 * MIB, size(KIB, GIB), "SIZE", "The largest request or response."
    )
    max_queue_nodes: int = setting(
        262_144, integer(1), "N", "The most nodes waiting to be computed. More are refused."
    )
    max_queue_seconds: float = setting(
        2.0, seconds, "SECONDS", "The longest expected wait in the queue. More is refused."
    )
    max_connections: int | None = setting(
        None,
        integer(1, 2**31 - 1),
        "N",
        "The most connections to a port. More are closed at once. Default: what the limit on open"
        " files leaves room for, up to 16,384.",
    )
    max_concurrent_rpcs: int = setting(
        16_384,
        integer(2, 2**31 - 1),
        "N",
        "The most RPCs in progress. More are refused. One connection may have half of them.",
    )
    shutdown_grace_seconds: float = setting(
        20.0, seconds, "SECONDS", "How long calls in flight may take to finish at shutdown."
    )
    max_connection_seconds: float = setting(
        0.0,
        seconds,
        "SECONDS",
        "Have clients connect anew this often, and so find new replicas in DNS. 0 is never.",
    )
    tls_cert: Path | None = _file("The server's certificate chain, as PEM. It turns TLS on.")
    tls_key: Path | None = _file("The private key of --tls-cert.")
    tls_client_ca: Path | None = _file("Take only clients with a certificate that this signed.")
    read_token: str | None = _secret()
    read_token_file: Path | None = _file("Holds the tokens for reads, one on each line.")
    write_token: str | None = _secret()
    write_token_file: Path | None = _file("Holds the tokens for writes, one on each line.")
    allow_anonymous_writes: bool = setting(
        False, switch, "", "With no write token, let all who may read write too, on any address."
    )
    share_graph: bool = setting(
        False, switch, "", "Let all who may read also see features, edges and the log of changes."
    )
    log_format: str = setting(
        "text", one_of("text", "json"), "NAME", "The log's form: text or json."
    )
    log_level: str = setting(
        "info",
        matching("(?i)info|warning|error", "info, warning or error"),
        "NAME",
        "The least that is logged: info, warning or error.",
    )
    slow_request_seconds: float = setting(
        1.0, seconds, "SECONDS", "Log a call that takes this long, with its stage times."
    )

    @property
    def writable(self) -> bool:
        """Return whether the graph can take changes, which needs a place for the update log."""
        return bool(self.state_dir or self.database)

    @classmethod
    def parse(cls, values: Mapping[str, Any], environ: Mapping[str, str] | None = None) -> Self:
        """Check the settings, and return them as a `Config`.

        `values` override the environment. A value of None, or an empty variable, counts as unset.

        Raises:
            ConfigError: A setting is unknown or not valid.
        """
        settings = settings_of(cls)
        variables = {ENV_PREFIX + name.upper(): name for name in settings}
        for_clients = {ADDRESS_VARIABLE, *CLIENT_VARIABLES.values()}
        # This dict maps the name of each given setting to (origin, raw value). The origin is the
        # name that an error will use for the setting, such as "--port" or "GNNSERVE_PORT".
        given: dict[str, tuple[str, Any]] = {}
        for variable, text in (environ or {}).items():
            if variable.startswith(ENV_PREFIX) and variable not in for_clients and text:
                require_known(variable, variables)
                given[variables[variable]] = variable, text
        for name, value in values.items():
            require_known(name, settings)
            if value is not None:
                has_flag = "help" in settings[name].metadata
                origin = settings[name].metadata.get("repeats_as") or (
                    flag(name) if has_flag else name
                )
                given[name] = origin, value

        parsed = {
            name: parse_setting(settings[name], origin, value)
            for name, (origin, value) in given.items()
        }
        config = cls(**parsed)
        config._require_consistent()
        return config

    def _require_consistent(self) -> None:
        """Raise ConfigError if two settings conflict, or if one lacks another that it needs."""
        if self.fanout and self.plan not in ("auto", "subgraph"):
            raise ConfigError(
                f"--fanout samples subgraphs, so it cannot go with --plan {self.plan}"
            )
        for name, needed in _NEEDS:
            if getattr(self, name) and not getattr(self, needed):
                raise ConfigError(f"{flag(name)} needs {flag(needed)}")
        if self.allow_anonymous_writes and (self.write_token or self.write_token_file):
            raise ConfigError("give a write token or --allow-anonymous-writes, not both")
        for name in ("read_token", "write_token"):
            if getattr(self, name) and getattr(self, f"{name}_file"):
                raise ConfigError(f"give {ENV_PREFIX}{name.upper()} or {flag(name)}-file, not both")
