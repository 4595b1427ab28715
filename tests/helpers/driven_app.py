"""The app, driven by keys and clicks, and a scripted run to show in it."""

import re
import time

from scripted import Script

VIEW_KEYS = "1234567"


def eventful(**options):
    """Healthy for 12 s, frozen for 3 s, starved for 12 s, hung for 2 s, starved for 12 s."""
    script = Script(planned=1500, **options).batches(600)
    script.stopped = (2,)
    script.hang(3).stopped = ()
    starved = {"wait_ms": 20, "job_ms": 150}
    return script.batches(300, **starved).hang(2).batches(300, **starved)


class Viewer:
    def __init__(self, pilot, clock):
        self.pilot, self.app, self._clock = pilot, pilot.app, clock

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def text(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips)

    @property
    def time(self):
        return re.search(r"\d\d:\d\d", self.text.splitlines()[1])[0]

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.pilot.pause()
        return self.text

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            await self.pilot.pause(0.05)

    async def click(self, label):
        y, line = next((y, line) for y, line in enumerate(self.text.splitlines()) if label in line)
        await self.pilot.click(offset=(line.index(label), y))
        await self.pilot.pause()
        return self.text

    async def wait(self, seconds=0.25):
        self._clock[0] += seconds
        self.app.tick()
        await self.pilot.pause()
        return self.text
