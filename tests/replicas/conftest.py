from contextlib import ExitStack

import pytest

from tests.servers import ServedBundle


@pytest.fixture
def replica(sage_bundle, database):
    """Starts one more, in this process."""
    with ExitStack() as stack:
        yield lambda bundle=sage_bundle, **flags: stack.enter_context(
            ServedBundle(bundle, **{"database": database} | flags)
        )


@pytest.fixture
def deaf(monkeypatch):
    """Replicas hear of no change, and so are behind until they are made to look."""
    monkeypatch.setattr("gnnserve.storage.logs.postgres.PostgresLog.watch", lambda *_: None)
    monkeypatch.setattr("gnnserve.live.follower.HEARTBEAT_SECONDS", 3600)
