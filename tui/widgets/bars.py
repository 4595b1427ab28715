"""The one-line bars above and below the view."""

from collections.abc import Sequence
from pathlib import Path

from wsiprof.analysis.metrics.progress import PHASE_NAMES
from wsiprof.events.facts import UNSEEN
from wsiprof.tui.canvas import BORDER, MUTED, Canvas, Ink, Run, runs_width, shorten
from wsiprof.tui.frame import Frame
from wsiprof.tui.widgets.drawn import Drawn
from wsiprof.units import NA, SECOND, clock, percent, plural, printable

BAR = Ink(fill="surface")
BAR_MUTED = Ink("muted", "surface")
BAR_KEY = Ink("accent", "surface", bold=True)
_LEAST_TRACK = 15
_ENDINGS = {"complete": ("DONE", "good"), "failed": ("FAILED", "bad")}


class HeaderBar(Drawn):
    """What is running, and how far it has got."""

    def draw(self, canvas: Canvas, frame: Frame) -> None:
        canvas.fill(BAR)
        progress = _progress(frame, meter_width=10 if canvas.width < 120 else 24)
        left = canvas.area(0, 0, max(0, canvas.width - runs_width(progress) - 1))
        canvas.runs(left.width + 1, 0, progress)
        state, colour = _state(frame)
        badge: Run = (f" {state} ", Ink(colour, bold=True, reverse=True))
        name: Run = (f" {printable(_slide_name(frame))}", Ink(fill="surface", bold=True))
        brand: Run = (" wsiprof ", BAR_KEY)
        place = [(f"  {detail}", BAR_MUTED) for detail in _place(frame)]
        runs = [brand, badge, name, *place]
        if runs_width(runs) >= left.width:
            room = left.width - runs_width([badge, *place])
            runs = [badge, (shorten(name[0], max(8, room)), name[1]), *place]
        for detail in _details(frame):
            run = (f"  {detail}", BAR_MUTED)
            if runs_width([*runs, run]) <= left.width:
                runs.append(run)
        left.runs(0, 0, runs)


def _state(frame: Frame) -> tuple[str, str]:
    status = frame.timeline.status
    if frame.loading:
        return "LOADING", "muted"
    if not frame.following:
        return ("REPLAY", "accent") if frame.playing else ("PAUSED", "warning")
    if status != "running":
        return _ENDINGS.get(status, ("INTERRUPTED", "warning"))
    stalls = frame.snapshot.stalls
    return ("STALLED", "bad") if stalls and stalls[-1].end is None else ("LIVE", "good")


def _slide_name(frame: Frame) -> str:
    paths, opened = frame.timeline.head.slide_paths, frame.snapshot.slide
    if not frame.timeline.head.origin.plans_slides:
        script = (Path(word).name for word in frame.timeline.head.typed_settings.command)
        return Path(opened.facts.path).name if opened else shorten(" ".join(script), 30)
    if not paths:
        return "no slide to do"
    number = opened.slide if opened else 0
    name = Path(paths[number]).name
    return name if len(paths) == 1 else f"{number + 1}/{len(paths)} {name}"


def _place(frame: Frame) -> list[str]:
    """Which loop is shown, where there are several."""
    lane = frame.lane
    lanes, share = lane.timeline.running_lanes, lane.head.share
    place = [f"rank {share.rank} of {share.count}"] if share else []
    if len(lanes) > 1:
        place.append(f"lane {lane.number} of {len(lanes)}")
    return place


def _details(frame: Frame) -> list[str]:
    """The most telling first, since the last are dropped on a narrow screen."""
    lane, opened = frame.lane, frame.snapshot.slide
    engine = lane.engine
    model = engine.model if engine else lane.head.typed_settings.model or UNSEEN
    details = {"none": ["no model"], UNSEEN: [], NA: []}.get(model, [model])
    if engine:
        details[:1] = [
            " + ".join([each, *(m.model for m in engine.further)]) for each in details[:1]
        ]
        batch = f"b{engine.batch_size} " if engine.batch_size else ""
        details.append(f"{batch}w{engine.workers}")
        if engine.precision:
            details.append(f"{engine.precision} on {lane.gpu.name if lane.gpu else 'CPU'}")
    return details + ([f"{opened.facts.reader} reader"] if opened else [])


def _progress(frame: Frame, meter_width: int) -> list[Run]:
    if frame.loading:
        return []
    snapshot = frame.snapshot
    done = snapshot.progress
    if pid := frame.timeline.head.attached:
        return [(f"process {pid} ", BAR)]
    if snapshot.is_final:
        return [(f"{plural(done.tiles, 'tile')} in {clock(snapshot.at / SECOND)} ", BAR)]
    if snapshot.phase.name == "steady" and not frame.timeline.head.origin.plans_slides:
        return [(f"{plural(done.tiles, 'tile')} ", BAR)]
    if snapshot.phase.name != "steady" or done.fraction is None:
        return [(f"{PHASE_NAMES[snapshot.phase.name]} ", BAR)]
    filled = round(done.fraction * meter_width)
    return [
        ("━" * filled, Ink("accent", "surface")),
        ("─" * (meter_width - filled), BAR_MUTED),
        (f" {percent(done.fraction):>3} ETA {clock(done.seconds_left)} ", BAR),
    ]


class TabBar(Drawn):
    """The views, and the whole run as a track that shows the playhead and takes clicks."""

    def __init__(self, titles: Sequence[str]) -> None:
        super().__init__()
        self._titles = titles
        self.current = 0

    def draw(self, canvas: Canvas, frame: Frame) -> None:
        x, needed = 0, sum(len(title) + 4 for title in self._titles) + _LEAST_TRACK
        for number, title in enumerate(self._titles):
            # Tabs give up their padding, and then their inner space, before the track does.
            squeeze = (
                0 if number == self.current else -((canvas.width - needed) // len(self._titles))
            )
            digit = f" {number + 1} " if squeeze < 2 else f" {number + 1}"
            label = f"{title} " if squeeze < 1 else title
            start, alarm = x, title == "Alerts" and frame.snapshot.stalls
            key, name = Ink("accent"), Ink("bad", bold=True) if alarm else MUTED
            if number == self.current:
                key = name = Ink("accent", bold=True, reverse=True)
            x = canvas.runs(x, 0, [(digit, key), (label, name)])
            canvas.area(start, 0, x - start).on_click(f"app.show_view({number})")
        self._track(canvas.area(x + 1, 0, canvas.width - x - 2), frame)

    def _track(self, canvas: Canvas, frame: Frame) -> None:
        at, length = frame.snapshot.at, max(1, frame.timeline.now)
        speed = f" {frame.speed:g}x" if frame.speed != 1 or frame.playing else ""
        total = f" / {clock(length / SECOND)}" if canvas.width > 40 else ""
        label = f" {clock(at / SECOND)}{total}{speed}"
        track = canvas.area(0, 0, canvas.width - len(label))
        canvas.text(track.width, 0, label)
        canvas.area(track.width, 0).on_click("app.toggle_play")
        if track.width < 2:
            return
        last = track.width - 1
        head = round(at / length * last)
        track.runs(0, 0, [("━" * head, Ink("accent")), ("─" * (track.width - head), BORDER)])
        for x in {round(stall.start / length * last) for stall in frame.lane.detector.stalls}:
            track.text(x, 0, "!", Ink("bad", bold=True))
        track.text(head, 0, "●", Ink("accent"))
        track.on_click(lambda x: f"app.seek({x * length // last})")


class KeyBar(Drawn):
    """The main keys, and the labels that every view must carry."""

    offers_zoom = True

    def draw(self, canvas: Canvas, frame: Frame) -> None:
        canvas.fill(BAR)
        labels = f"{' · '.join(frame.snapshot.labels)} "
        canvas.right(canvas.width, 0, labels, Ink("warning", "surface"))
        moving = frame.playing or (frame.following and frame.timeline.status == "running")
        keys = [
            ("q", "quit", "quit"),
            ("?", "help", "help"),
            ("space", "pause" if moving else "play", "toggle_play"),
            *([] if frame.following else [("end", "now", "follow")]),
            *([("l", "lane", "next_lane")] if len(frame.lanes) > 1 else []),
            ("e", "evidence", "evidence"),
            ("←→", "step", "step(-0.05)"),
            *([("+-", "zoom", "zoom(1)")] if self.offers_zoom else []),
            ("n p", "alerts", "jump_to_alert(-1)"),
            ("<>", "speed", "change_speed(1)"),
            ("t", "theme", "next_theme"),
            ("^p", "commands", "command_palette"),
        ]
        draw_keys(canvas.area(0, 0, canvas.width - len(labels)), keys)


def draw_keys(canvas: Canvas, keys: Sequence[tuple[str, str, str]]) -> None:
    """As many as fit, each with its label and the app's action for a click."""
    x = 0
    for key, label, action in keys:
        runs = [(f" {key}", BAR_KEY), (f" {label} ", BAR_MUTED)]
        if x + runs_width(runs) > canvas.width:
            break
        canvas.area(x, 0, runs_width(runs)).on_click(f"app.{action}")
        x = canvas.runs(x, 0, runs)
