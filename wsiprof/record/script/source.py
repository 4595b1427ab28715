"""A user's command as a source of events, which are made from what its hooks send."""

from collections.abc import Sequence
from pathlib import Path

from wsiprof.events import CommandPart, End, Ending, Event, Notice, RunClock
from wsiprof.record.script.command import Command
from wsiprof.record.script.messages import Mailbox
from wsiprof.record.script.translator import Translator
from wsiprof.record.tools.watch import ToolWatch
from wsiprof.system import children
from wsiprof.units import SECOND, number

_SUSPENDED_NS = SECOND


class ScriptSource:
    """Signals are passed on to the command, and it decides whether to stop.

    `log` is the file that its output goes to, if there is one.
    """

    def __init__(
        self,
        command: Command,
        mailbox: Mailbox,
        clock: RunClock,
        log: Path | None,
        changes: Sequence[str],
    ) -> None:
        self._command, self._mailbox, self._clock, self._log = command, mailbox, clock, log
        self._translator = Translator(clock.origin, command.pid, changes)
        self._tools = ToolWatch()
        self._code: int | None = None
        self._polled_at = 0
        self._began = command.began_at - clock.origin
        self._news: list[Event] = [CommandPart(t=self._began, start=self._began, name="whole")]
        self.pids = [command.pid]

    def exited(self) -> bool:
        self._code, self._polled_at = self._command.poll(), self._clock.now()
        return self._code is not None

    def events(self) -> list[Event]:
        events, self._news = self._news, []
        events += self._translator.translate(self._mailbox.read(), self._polled_at)
        events += self._tools.hear(events, self._polled_at)
        if self._code is not None:
            stopped = self._command.interrupted_at
            since_origin = stopped and stopped - self._clock.origin
            events += self._translator.finish(self._polled_at, not self._code, since_origin)
            events.append(CommandPart(t=self._polled_at, start=self._began, name="whole"))
        return events

    def wait(self, seconds: float) -> None:
        before = self._clock.now()
        self._command.wait(seconds)
        if (slept := self._clock.now() - before) > _SUSPENDED_NS:
            text = f"wsiprof was suspended for {number(slept / SECOND)} s, as by Ctrl-Z;"
            text += " if the command was too, that time is in its figures"
            self._news.append(Notice(t=before, message=text))

    def ending(self) -> End:
        code = self._code
        assert code is not None
        status: Ending = "failed" if code else "complete"
        signalled = -code in children.STOP_SIGNALS or code - 128 in children.STOP_SIGNALS
        if signalled or (code and self._command.interrupted_at):
            status = "interrupted"
        message = f"the command {children.describe_exit(code)}"
        if self._log:
            message += f"; its output is in {self._log}"
        now = self._clock.now()
        return End(
            t=now, status=status, message=message if status == "failed" else None, exit_code=code
        )
