import base64
import io
import json
import os
import re
import shutil
import subprocess
import zlib
from urllib.parse import unquote

import pytest
from msgspec.structs import replace
from PIL import Image, ImageColor

from wsiprof import events as ev
from wsiprof.export.slide_maps import MAX_SLIDES

from rolled import rolled_up
from scripted import Script, cohort, on_gpu, with_lane

MARKUP = "<img src=x onerror=alert(1)>{{7*7}}&lt;\"'.svs"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# The report allows no script, so a page around it does the measuring.
PROBE = """<!doctype html><iframe width=1100 height=800 src="out.html"></iframe><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  document.body.textContent = encodeURIComponent(JSON.stringify({
    title: page.querySelector("h1").textContent,
    text: page.body.innerText,
    images: all("img").map(image => image.naturalWidth),
    axes: all("svg").map(svg => svg.getBoundingClientRect()).map(box => [box.left, box.width]),
    paths: all("path").map(path => path.getTotalLength()),
    requests: frames[0].performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  }));
};
</script>"""


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
def test_chromium_draws_it_with_no_request_and_names_as_text(export, tmp_path):
    export(Script(MARKUP).batches(60).hang(2).batches(40).end(), "html")
    (tmp_path / "probe.html").write_text(PROBE)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    command = [CHROMIUM, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    seen = json.loads(unquote(re.search(r"<body>(.*)</body>", done.stdout, re.DOTALL)[1]))
    assert seen["title"] == MARKUP
    for words in ("Verdict", "random weights", "1 stall", "no batch; usually every 20.0 ms"):
        assert words in seen["text"]
    assert seen["images"] == [40, 40]
    assert len(seen["axes"]) == 7 and len({tuple(axis) for axis in seen["axes"]}) == 1
    assert min(seen["paths"]) > 0
    assert (seen["requests"], seen["overflow"]) == (0, 0)


def test_it_links_to_nothing_and_escapes_every_text(export):
    script = Script(MARKUP).on(host=MARKUP).batches(5).add(ev.Notice, message=MARKUP)
    page = export(script.add(ev.StageTimed, name=MARKUP, start=0).end("failed", MARKUP), "html")
    assert page.count("&lt;img src=x") >= 6 and "<img src=x" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert not re.search(r"<script|url\(|@import|https?:", page)


def test_its_size_is_bounded(export):
    script = Script(forward_ms=100)
    opened = next(event for event in script.events if isinstance(event, ev.SlideOpened))
    script.events += [replace(opened, slide=number) for number in range(1, 200)]
    for _ in range(40):
        script.batches(60).hang(3).add(ev.Notice, message="again")
    page = export(script.end(), "html")
    assert len(page) < 150_000
    assert page.count("<figure>") == MAX_SLIDES and f"the first {MAX_SLIDES} of 200" in page
    assert "the 30 longest of 40" in page and "and 10 more" in page


def test_a_damaged_map_and_unmeasured_figures_read_na(export):
    script = Script(gpu=False).batches(5).end()
    script.events = [
        replace(e, map=replace(e.map, thumbnail=b"?")) if isinstance(e, ev.SlideOpened) else e
        for e in script.events
    ]
    page = export(script, "html")
    assert "Map: n/a" in page and "<span>GPU busy</span><b>n/a</b>" in page
    assert not re.search(r"\b(nan|None)\b", page)


def test_the_map_shows_ink_that_was_left_out_unless_redacted(export):
    script = Script().batches(5).end()
    assert "left out" not in export(script, "html")
    grid, marks = zlib.compress(b"\xff" * 2400 + bytes(2400)), b"\1" * 200 + bytes(1000)
    changes = {"batch_grid": grid, "job_grid": grid, "left_out": zlib.compress(marks)}
    script.events = [
        replace(e, map=replace(e.map, **changes)) if isinstance(e, ev.SlideOpened) else e
        for e in script.events
    ]
    page = export(script, "html")
    key = re.search(r'color: (#\w+)"></i> left out', page)[1]
    picture = Image.open(io.BytesIO(base64.b64decode(re.search(r'png;base64,([^"]+)', page)[1])))
    ink, glass, tile = (picture.getpixel((9, y)) for y in (2, 10, 20))
    assert ink == ImageColor.getcolor(key, "RGBA") != tile
    assert glass[3] == 0 < tile[3]
    assert not re.search("left out|base64", export(script, "html", redact=True))


def test_a_watched_run_shows_its_command_lanes_and_parts_read(export, two_lanes):
    page = export(two_lanes, "html")
    for words in ("python a.py", "</i>lane 0", "</i>lane 1", 'alt="Parts read"', "<td>save</td>"):
        assert words in page


def test_each_lane_has_its_own_maps_and_ceiling(export):
    page = export(with_lane(cohort([0], more=1), on_gpu(cohort([0], first=1), "1")), "html")
    assert page.count("ms a tile</span>") == 2
    assert "model alone, 3,200" in page


def test_a_slide_that_was_rolled_up_is_not_called_unread(export, tmp_path):
    page = export(rolled_up(cohort([0] * 40).end(), tmp_path / "long.json"), "html")
    assert "read cost rolled up" in page
    assert "nothing read" not in page
