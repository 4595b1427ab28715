from contextlib import asynccontextmanager

import pytest

from wsiprof.sessions.follower import Follower
from wsiprof.tui.app import ProfilerApp

from driven_app import Viewer


@pytest.fixture
def watch(tmp_path):
    @asynccontextmanager
    async def open_viewer(script, size=(80, 24), **options):
        clock = [0.0]
        follower = Follower(script.save(tmp_path / "s.json"))
        follower.catch_up()
        async with ProfilerApp(follower, clock=lambda: clock[0], **options).run_test(
            size=size
        ) as pilot:
            await pilot.pause()
            yield Viewer(pilot, clock)

    return open_viewer
