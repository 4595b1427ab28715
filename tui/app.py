"""The app: a timer folds in new events, takes one snapshot and hands it to what is on screen."""

import asyncio
import gc
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from wsiprof.analysis.report.snapshot import Snapshot
from wsiprof.analysis.timeline.lane import Lane
from wsiprof.sessions.follower import Follower
from wsiprof.store.format import log_path
from wsiprof.tui.frame import Frame
from wsiprof.tui.playhead import Playhead
from wsiprof.tui.themed import ThemedApp
from wsiprof.tui.views.alerts import AlertsView
from wsiprof.tui.views.batches import BatchesView
from wsiprof.tui.views.output import OutputView
from wsiprof.tui.views.overview import Overview
from wsiprof.tui.views.slide_map import SlideMapView
from wsiprof.tui.views.slides import SlidesView
from wsiprof.tui.views.stacks import StacksView
from wsiprof.tui.views.system import SystemView
from wsiprof.tui.views.workers import WorkersView
from wsiprof.tui.widgets.bars import HeaderBar, KeyBar, TabBar

FRAME_SECONDS = 0.25
# How long one frame may spend reading. Once a large session has its first frame, it gets longer.
_READ_SECONDS = 0.1
_LOAD_SECONDS = 0.4


class Recording(Protocol):
    """A run that this viewer started."""

    @property
    def error(self) -> str | None: ...


class MainScreen(Screen[None]):
    """Holds the keys, so that a dialog over it gets them first."""

    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(number + 1), f"app.show_view({number})") for number in range(9)),
        Binding("tab", "app.next_view(1)"),
        Binding("shift+tab", "app.next_view(-1)"),
        Binding("space", "app.toggle_play"),
        Binding("left", "app.step(-0.05)"),
        Binding("right", "app.step(0.05)"),
        Binding("shift+left,pageup", "app.step(-0.5)"),
        Binding("shift+right,pagedown", "app.step(0.5)"),
        Binding("home", "app.seek(0)"),
        Binding("end", "app.follow"),
        Binding("plus,equals_sign", "app.zoom(1)"),
        Binding("minus", "app.zoom(-1)"),
        Binding("0", "app.zoom(0)"),
        Binding("less_than_sign,comma", "app.change_speed(-1)"),
        Binding("greater_than_sign,full_stop", "app.change_speed(1)"),
        Binding("n", "app.jump_to_alert(1)"),
        Binding("p", "app.jump_to_alert(-1)"),
        Binding("l", "app.next_lane"),
        Binding("e", "app.evidence"),
        Binding("question_mark", "app.help"),
        Binding("t", "app.next_theme"),
        Binding("q", "app.quit"),
    ]


class ProfilerApp(ThemedApp[bool]):
    """Exits with True if the user wants the recording stopped."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "stop", priority=True)]

    def __init__(
        self,
        follower: Follower | Sequence[Follower],
        theme: str | None = None,
        recording: Recording | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(theme)
        self._followers = [follower] if isinstance(follower, Follower) else list(follower)
        follower, self._recording, self._now = self._followers[0], recording, clock
        self._playhead = Playhead(follower.timeline.first_lane)
        self._loading = True
        self._last_tick = clock()
        self._drawn: tuple[object, ...] = ()
        self._alerts = AlertsView()
        self._views = [
            *(Overview(), SlideMapView(), WorkersView()),
            *(SystemView(), BatchesView(), self._alerts, StacksView()),
        ]
        run = follower.timeline.head
        may_have_many = len(run.slide_paths) > 1 or not run.origin.plans_slides
        if may_have_many or run.share or run.sample or run.resume:
            self._views.append(SlidesView())
        if run.typed_settings.logged:  # Last, so that it changes no other view's number.
            self._views.append(OutputView(log_path(follower.path)))
        self._tabs = TabBar([view.TITLE for view in self._views])
        self._header, self._keys = HeaderBar(), KeyBar()

    def get_default_screen(self) -> Screen[None]:
        return MainScreen(id="_default")

    def compose(self) -> ComposeResult:
        for view in self._views[1:]:
            view.display = False
        yield from (self._header, self._tabs, *self._views, self._keys)

    def on_mount(self) -> None:
        if not self.is_headless:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, self.action_stop)
        self._load()
        if len(self._followers) > 1:  # Only this view shows all the ranks.
            self.action_show_view(len(self._views) - 1)

    def _load(self) -> None:
        """Read what the file holds as fast as possible, and only then settle to the frame rate."""
        self.tick()
        if self._loading:
            self.call_after_refresh(self._load)
        else:
            self.set_interval(FRAME_SECONDS, self.tick)

    def tick(self) -> None:
        deadline = time.monotonic() + (
            _LOAD_SECONDS if self._loading and self._drawn else _READ_SECONDS
        )
        while (
            more := sum(each.advance() for each in self._followers) > 0
        ) and time.monotonic() < deadline:
            pass
        self._loading &= more
        if self._recording and self._recording.error:
            self.exit(False)
        if self._lane.steady_start is None:
            begun = (lane for lane in self._lanes() if lane.steady_start is not None)
            self._show_lane(next(begun, self._lane))
        now = self._now()
        self._playhead.advance(now - self._last_tick)
        self._last_tick = now
        self._draw()

    def _follow_loops(self) -> None:
        """Show the loop that was running at the playhead, and the main one once all are over."""
        lane, timeline = self._lane, self._lane.timeline
        if len(timeline.loops) > 1:
            is_over = self._playhead.following and timeline.status != "running"
            loop = None if is_over else timeline.command.loop_at(self._playhead.at)
            lanes = timeline.loops.get(loop, timeline.lanes) if loop is not None else timeline.lanes
            self._show_lane(lanes.get(lane.number, lanes[0]))

    def _draw(self) -> None:
        self._follow_loops()
        lane, head = self._lane, self._playhead
        state = (head.axis, head.following, head.playing, head.speed, self._loading)
        wanted = (
            [(each.timeline.revision, each.timeline.status) for each in self._followers],
            lane,
            head.at,
            self._palette,
            self._tabs.current,
            state,
        )
        if wanted == self._drawn:
            return
        self._drawn = wanted
        frame = Frame(
            Snapshot(lane, head.at),
            head.recent_axis,
            *state,
            self._followers[0].saved_summary if len(self._followers) == 1 else None,
            self.palette,
            [each.timeline for each in self._followers],
        )
        for widget in (self._header, self._tabs, self._views[self._tabs.current], self._keys):
            widget.show(frame)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        yield from super().get_system_commands(screen)
        for number, view in enumerate(self._views):
            yield SystemCommand(
                f"View: {view.TITLE}", f"Key {number + 1}", partial(self.action_show_view, number)
            )
        yield SystemCommand("Help", "The keys, and what each metric means", self.action_help)
        yield SystemCommand("Quit", "Key q", self.action_quit)

    def action_show_view(self, number: int) -> None:
        if number >= len(self._views):
            return
        self._tabs.current = number
        self._keys.offers_zoom = self._views[number].HAS_TIME_AXIS
        for position, view in enumerate(self._views):
            view.display = position == number
        self._views[number].focus()
        self._draw()

    def action_next_view(self, direction: int) -> None:
        self.action_show_view((self._tabs.current + direction) % len(self._views))

    def action_next_lane(self) -> None:
        lanes = self._lanes()
        places = [(lane.timeline, lane.number) for lane in lanes]
        here = self._lane.timeline, self._lane.number
        now = places.index(here) if here in places else -1
        self._show_lane(lanes[(now + 1) % len(lanes)])
        self._draw()

    def action_go_to(self, rank: int | None, lane: int, time: int) -> None:
        for timeline in (each.timeline for each in self._followers):
            if rank == (timeline.head.share.rank if timeline.head.share else None):
                self._show_lane(timeline.lanes[lane])
        self._playhead.seek(time)
        self.action_show_view(0)

    def _lanes(self) -> list[Lane]:
        return [lane for each in self._followers for lane in each.timeline.running_lanes]

    @property
    def _lane(self) -> Lane:
        return self._playhead.lane

    def _show_lane(self, lane: Lane) -> None:
        self._playhead.lane = lane

    def action_toggle_play(self) -> None:
        self._playhead.toggle()
        self._draw()

    def action_seek(self, time: int) -> None:
        self._playhead.seek(time)
        self._draw()

    def action_follow(self) -> None:
        self.action_seek(self._lane.now)

    def action_step(self, spans: float) -> None:
        self._playhead.step(spans)
        self._draw()

    def action_zoom(self, direction: int) -> None:
        shown = self._views[self._tabs.current]
        if shown.HAS_TIME_AXIS:
            self._playhead.zoom(direction)
            self._draw()
        else:
            self.clear_notifications()
            self.notify(f"{shown.TITLE} has no time axis to zoom", timeout=2)

    def action_change_speed(self, direction: int) -> None:
        self._playhead.change_speed(direction)
        self._draw()

    def action_jump_to_alert(self, direction: int) -> None:
        if (number := self._playhead.jump_to_stall(direction)) is None:
            self.notify(f"No {'later' if direction > 0 else 'earlier'} alert", timeout=2)
        else:
            self._alerts.select(number)
        self._draw()

    # Dialogs need Textual's stock widgets, which would delay the first frame if imported above.

    def action_open_alert(self, number: int) -> None:
        from wsiprof.tui.screens.evidence import alert_dialog

        self._playhead.show_stall(number)
        self._draw()
        self.push_screen(alert_dialog(self._lane, number))

    def action_evidence(self) -> None:
        from wsiprof.tui.screens.evidence import verdict_dialog

        self.push_screen(verdict_dialog(Snapshot(self._lane, self._playhead.at)))

    def action_help(self) -> None:
        from wsiprof.tui.screens.help import help_dialog

        self.push_screen(help_dialog())

    def action_stop(self) -> None:
        self.exit(True)

    async def action_quit(self) -> None:
        from wsiprof.tui.screens.quit import QuitDialog

        if self._recording is None or self._lane.timeline.status != "running":
            self.exit(False)
        elif self._lane.head.origin.sampled:  # Only the sampling stops.
            self.exit(True)
        elif not isinstance(self.screen, QuitDialog):
            self.push_screen(QuitDialog(), self._quit_as_chosen)

    def _quit_as_chosen(self, choice: str | None) -> None:
        if choice:
            self.exit(choice == "stop")


def view(
    followers: Sequence[Follower], theme: str | None, recording: Recording | None = None
) -> bool:
    """Show a session until the user quits. Returns whether they asked to stop the recording."""
    gc.freeze()  # The libraries' objects never become garbage, and scanning them is not free.
    return bool(ProfilerApp(followers, theme, recording).run())
