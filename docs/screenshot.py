"""Save a screenshot of `wsiprof demo` while it runs: screenshot.py OUT.svg"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from wsiprof.session import Follower
from wsiprof.tui.app import ProfilerApp

SIZE = (132, 42)
SECONDS_IN = 42


async def capture(session: Path) -> str:
    app = ProfilerApp(Follower(session), "dark")
    async with app.run_test(size=SIZE) as pilot:
        await pilot.pause(1)
        return app.export_screenshot(title="wsiprof demo")


def main(out: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CONFIG_HOME"] = folder  # Leave the user's own theme alone.
        session = Path(folder) / "demo.json"
        command = [sys.executable, "-m", "wsiprof", "demo", "--out", session]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as demo:
            try:
                time.sleep(SECONDS_IN)
                out.write_text(asyncio.run(capture(session)))
            finally:
                demo.terminate()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
