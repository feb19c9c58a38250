import asyncio

import pytest
import uvloop

import multiworld._aio.channel
import multiworld.manager  # noqa: F401  (Imported once here, not in every forked rank.)


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    """Runs a coroutine on a new loop of each kind."""
    return request.param
