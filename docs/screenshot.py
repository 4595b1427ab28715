"""Save a screenshot of `wsiprof demo` while it runs: screenshot.py OUT.png

Needs the DejaVu Sans Mono font. Textual's own SVG export would depend on the reader's fonts.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from textual.strip import Strip

from wsiprof.sessions.follower import Follower
from wsiprof.tui.app import ProfilerApp
from wsiprof.units import SECOND

COLUMNS, ROWS = 132, 42
CELL_WIDTH, CELL_HEIGHT, FONT_SIZE = 12, 23, 20
LOOP_SECONDS = 29
EIGHTHS = "▁▂▃▄▅▆▇█"


def paint(strips: list[Strip]) -> Image.Image:
    fonts = [ImageFont.truetype(f"DejaVuSansMono{face}.ttf", FONT_SIZE) for face in ("", "-Bold")]
    image = Image.new("RGB", (COLUMNS * CELL_WIDTH, ROWS * CELL_HEIGHT))
    draw = ImageDraw.Draw(image)
    for row, strip in enumerate(strips):
        cells = [(character, segment.style) for segment in strip for character in segment.text]
        for column, (character, style) in enumerate(cells):
            ink, paper = (tuple(colour.get_truecolor()) for colour in (style.color, style.bgcolor))
            left, top = column * CELL_WIDTH, row * CELL_HEIGHT
            right, bottom = left + CELL_WIDTH - 1, top + CELL_HEIGHT - 1
            draw.rectangle((left, top, right, bottom), paper)
            # Terminals draw block characters themselves, so that they meet without seams.
            if character == "▀":
                draw.rectangle((left, top, right, top + CELL_HEIGHT // 2), ink)
            elif character in EIGHTHS:
                height = CELL_HEIGHT * (EIGHTHS.index(character) + 1) // 8
                draw.rectangle((left, bottom + 1 - height, right, bottom), ink)
            else:
                draw.text((left, top), character, ink, fonts[bool(style.bold)])
    return image


async def capture(session: Path) -> Image.Image:
    follower = Follower(session)
    lane, app = follower.timeline.first_lane, ProfilerApp(follower, "dark")
    async with app.run_test(size=(COLUMNS, ROWS)) as pilot:
        while lane.now - (lane.steady_start or lane.now) < LOOP_SECONDS * SECOND:
            await pilot.pause(0.25)
            if lane.timeline.status != "running":
                sys.exit("the demo ended early")
        return paint(app.screen._compositor.render_strips())


def main(out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CONFIG_HOME"] = folder  # Leave the user's own theme alone.
        os.environ.pop("NO_COLOR", None)
        session = Path(folder) / "demo.json"
        command = [sys.executable, "-m", "wsiprof", "demo", "--out", session]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as demo:
            try:
                while demo.poll() is None and not (session.exists() and session.stat().st_size):
                    time.sleep(0.5)
                asyncio.run(capture(session)).save(out, optimize=True)
            finally:
                demo.terminate()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
