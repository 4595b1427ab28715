"""What any Python of a watched command says, whether or not it runs a loop."""

from wsiprof import events as ev
from wsiprof.probes.processes import is_alive
from wsiprof.record.script import messages as m

Report = m.PythonStarted | m.Traceable | m.Part | m.Exiting


class Processes:
    def __init__(self, emit: ev.Emit) -> None:
        self._emit = emit
        self._exiting: dict[int, int] = {}

    def add(self, message: Report) -> None:
        match message:
            case m.Part():
                self._emit(ev.CommandPart(t=message.t, start=message.start, name=message.name))
            case m.Exiting():
                self._exiting[message.pid] = message.t
            case _:
                traceable = isinstance(message, m.Traceable)
                self._emit(ev.PythonStarted(t=message.t, pid=message.pid, traceable=traceable))

    def tick(self, now: int, all_ended: bool = False) -> None:
        for pid, start in list(self._exiting.items()):
            if all_ended or not is_alive(pid):
                del self._exiting[pid]
                self._emit(ev.CommandPart(t=max(now, start), start=start, name="exit"))
