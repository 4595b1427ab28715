"""Pressure stall information: how long tasks have waited for CPU, memory and I/O."""

from pathlib import Path

from wsiprof.errors import first_line
from wsiprof.events import RESOURCES, Pressure
from wsiprof.system import cgroup


class PressureProbe:
    """Reads the kernel's totals. Poll no faster than every 100 ms, or they come out low."""

    def __init__(self, files: dict[str, Path], is_host: bool = False) -> None:
        self._files = files
        self._is_host = is_host
        self.reason = None if files else "this process is in no cgroup v2, which PSI needs"

    @classmethod
    def for_host(cls, folder: Path = Path("/proc/pressure")) -> "PressureProbe":
        return cls({resource: folder / resource for resource in RESOURCES}, is_host=True)

    @classmethod
    def for_cgroup(cls, proc: Path = cgroup.PROC_SELF) -> "PressureProbe":
        folder = next(cgroup.directories(None, proc), None)
        return cls({r: folder / f"{r}.pressure" for r in RESOURCES} if folder else {})

    def read(self) -> Pressure | None:
        totals = {}
        for resource, path in self._files.items():
            try:
                for line in path.read_text().splitlines():
                    totals[f"{resource}_{line.split()[0]}"] = int(line.rpartition("total=")[2])
            except (OSError, ValueError, IndexError) as error:
                self.reason = (
                    f"cannot read {path} ({first_line(error)}); PSI may need psi=1 at boot"
                )
        if self._is_host:
            totals.pop("cpu_full", None)  # The kernel prints a 0 that it does not measure.
        return Pressure(*map(totals.get, Pressure.__struct_fields__)) if totals else None
