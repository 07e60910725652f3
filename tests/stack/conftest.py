"""`make check-compose` runs these tests, with a Docker engine. They use compose's own ports."""

import pytest

from tests.stack.compose import Stack


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    Stack(tmp_path_factory.mktemp("build")).build()


@pytest.fixture
def stack(image, tmp_path):
    with Stack(tmp_path / "project") as stack:
        yield stack
