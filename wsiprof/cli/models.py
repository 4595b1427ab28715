"""`wsiprof models`: the encoder presets."""

import json
from collections import defaultdict
from dataclasses import asdict

from rich.table import Table

from wsiprof.cli.terminal import console, print_table
from wsiprof.presets import PRESETS, Preset, default_tile_size

# What 80 columns leave. A longer id gets a line of its own, from which it can be copied whole.
_HUB_ID_WIDTH = 35
_NOTES = """
Patch: the tile that the model's makers cut, in px at 20x. It sets no default.
* Gated: pretrained weights need access on the Hugging Face Hub, and a login.
+ Pretrained weights from the hub need wsiprof's transformers extra.
Any preset runs offline with --weights random, or with --weights FILE.
--model also takes a timm name, hf-hub:ID, module:factory or none."""


def run_models(as_json: bool) -> int:
    if as_json:
        rows = [asdict(preset) | {"tile_size": _tile_size(preset)} for preset in PRESETS.values()]
        print(json.dumps(rows, indent=2))
        return 0
    table = Table(box=None, pad_edge=False, padding=(0, 1), collapse_padding=True)
    table.add_column("Preset", no_wrap=True)
    table.add_column("Params", justify="right", no_wrap=True)
    table.add_column("Output", justify="right", no_wrap=True)
    table.add_column("Pooling", no_wrap=True)
    table.add_column("Patch", justify="right", no_wrap=True)
    table.add_column("Hub id", overflow="fold")
    long_ids = [preset.hub_id for preset in PRESETS.values() if len(preset.hub_id) > _HUB_ID_WIDTH]
    for preset in PRESETS.values():
        hub_id = preset.hub_id
        table.add_row(
            preset.name + _marks(preset),
            f"{preset.parameters / 1e6:,.0f} M",
            str(preset.features),
            preset.pooling,
            str(preset.patch_size),
            f"({long_ids.index(hub_id) + 1})" if hub_id in long_ids else hub_id,
        )
    out = console()
    print_table(out, table)
    out.print()
    for number, hub_id in enumerate(long_ids, 1):
        out.print(f"({number}) {hub_id}")
    out.print()
    print_table(out, _transforms())
    out.print(_NOTES)
    return 0


def _transforms() -> Table:
    """A row for each way from a tile to the input, since the first table has no room for more."""
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for preset in PRESETS.values():
        cells = preset.interpolation, f"{preset.crop:g}", _tile_size(preset), preset.size
        groups[tuple(map(str, cells))].append(preset.name)
    headings = "Interpolation", "Crop", "Tile", "Input", "Presets"
    table = Table(*headings, box=None, pad_edge=False, padding=(0, 1), collapse_padding=True)
    *rare, usual = sorted(groups, key=lambda row: len(groups[row]))
    for row in rare:
        table.add_row(*row, ", ".join(groups[row]))
    table.add_row(*usual, "all the others")
    return table


def _tile_size(preset: Preset) -> int:
    return default_tile_size(preset.size, preset.crop)


def _marks(preset: Preset) -> str:
    return ("*" if preset.gated else "") + ("+" if preset.library == "transformers" else "")
