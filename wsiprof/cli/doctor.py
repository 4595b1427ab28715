"""`wsiprof doctor`: what can be measured here, and what a slide will cost to read."""

import os
from pathlib import Path

from msgspec.structs import replace

from wsiprof import __version__
from wsiprof.analysis.diagnosis.amplification import explain_amplification
from wsiprof.analysis.thresholds import AMPLIFICATION
from wsiprof.cli.terminal import console, print_pairs
from wsiprof.engine.run.survey import SlideSurvey, describe_torch, survey_slide
from wsiprof.events import RunClock
from wsiprof.events.facts import Slide
from wsiprof.inputs.slide_files import find_slides
from wsiprof.probes.machine import describe_machine, own_commit
from wsiprof.probes.nvml import GpuProbe, Nvml
from wsiprof.probes.pressure import PressureProbe
from wsiprof.probes.processes import TreeProbe
from wsiprof.probes.stacks import why_no_stacks
from wsiprof.record.preflight import require_linux
from wsiprof.units import MS, NA, SECOND, number, plural, size

Rows = list[tuple[str, str]]


def run_doctor(slide: Path | None) -> int:
    require_linux()
    survey = survey_slide(find_slides([str(slide)])[0]) if slide else None
    out = console()
    print_pairs(out, _machine() + _gpus() + _kernel())
    if survey:
        out.print()
        print_pairs(out, _slide(survey))
    return 0


def _machine() -> Rows:
    machine = describe_machine()
    quota = "" if machine.cpu_quota is None else f", a quota of {machine.cpu_quota:g}"
    cores = f"{machine.usable_cores} of {machine.host_cores} cores usable{quota}"
    libraries = (f"{name} {version or NA}" for name, version in machine.libraries.items())
    return [
        ("wsiprof", f"{__version__}, commit {own_commit() or NA}"),
        (
            "CPU",
            f"{machine.cpu or NA}: {cores}",
        ),
        ("Memory", size(machine.memory_bytes)),
        ("Libraries", ", ".join(libraries)),
        ("torch", describe_torch()),
    ]


def _gpus() -> Rows:
    nvml = Nvml()
    rows = []
    for index, handle in enumerate(nvml.handles()):
        GpuProbe(nvml, handle, RunClock()).read()
        rows.append((f"GPU {index}", nvml.call("GPU name", "nvmlDeviceGetName", handle) or NA))
    if not rows:
        return [("GPU samples", f"{NA}: {next(iter(nvml.limits.values()), 'NVML lists no GPU')}")]
    missing = [(subject, f"{NA}: {reason}") for subject, reason in nvml.limits.items()]
    return rows + (missing or [("GPU samples", "yes: busy time, memory, power, clocks, heat")])


def _kernel() -> Rows:
    rows = []
    for scope, probe in (
        ("host", PressureProbe.for_host()),
        ("cgroup", PressureProbe.for_cgroup()),
    ):
        probe.read()
        rows.append((f"PSI {scope}", f"{NA}: {probe.reason}" if probe.reason else "yes"))
    readable = TreeProbe(os.getpid()).read() is not None
    rows.append(
        ("Processes", "yes: CPU, RSS, faults" if readable else f"{NA}: /proc is unreadable")
    )
    for label, name in (("Run queue", "schedstat"), ("Bytes read", "io")):
        path = Path("/proc/thread-self") / name
        rows.append((label, "yes" if path.exists() else f"{NA}: this kernel has no {path}"))
    refusal = why_no_stacks()
    rows.append(("Stacks", f"{NA}: {refusal}" if refusal else "yes, with py-spy"))
    return rows


def _slide(survey: SlideSurvey) -> Rows:
    header, facts = survey.header, survey.slide.facts
    spacing = NA if facts.slide_mpp is None else f"{facts.slide_mpp:.4g} µm/px"
    rows = [
        ("Slide", f"{header.name}: {header.vendor}, {size(header.file_bytes)}, spacing {spacing}")
    ]
    for level in header.levels:
        blocks = f"{level.block[0]}x{level.block[1]} px" if level.block else NA
        layout = f"{level.width:,} x {level.height:,}, downsample {level.downsample:.4g}"
        rows.append((f"Level {level.index}", f"{layout}, blocks {blocks}"))
    assert facts.tiles is not None and facts.tiling_ns is not None
    tiles = f"{plural(facts.tiles, 'tile')} of {facts.read_size} px at level {facts.level}"
    rows.append(("At defaults", f"{tiles}, found in {facts.tiling_ns / SECOND:.1f} s"))
    for reader, cost in survey.costs.items():
        text = f"read amplification {number(cost.amplification, 'x')} with one worker"
        if cost.ns_per_tile:
            seconds = number(cost.ns_per_tile * facts.tiles / SECOND)
            text += f"; about {number(cost.ns_per_tile / MS)} ms a tile, {seconds} s in all"
        rows.append((reader, text))
        if cost.amplification and cost.amplification >= AMPLIFICATION:
            read_so = replace(facts, reader="blocks") if reader == "blocks" else facts
            rows.append(("", explain_amplification(read_so, cost.amplification)))
    if facts.blocks_refusal:
        rows.append(("blocks", f"{NA}: {facts.blocks_refusal}"))
    if header.levels[facts.level].needs_blocks:
        rows.append(("openslide", f"{NA}: it cannot read level {facts.level} of this file rightly"))
    return rows + _decoding(facts) + [("Notice", notice) for notice in survey.slide.notices]


def _decoding(facts: Slide) -> Rows:
    rows = []
    if facts.cpu_tile_ns:
        rate = number(SECOND / facts.cpu_tile_ns)
        text = f"one core decodes {facts.codec_name} for about {rate} tiles/s"
        is_costly = facts.codec == "jpeg2000"
        rows.append(
            (
                "Decoding",
                text + ("; that codec is the cost, at many times JPEG's" if is_costly else ""),
            )
        )
    if facts.tiles:
        can = "yes: a GPU would decode it where the cores cannot keep up"
        rows.append(("On a GPU", f"no: {facts.gpu_refusal}" if facts.gpu_refusal else can))
    return rows
