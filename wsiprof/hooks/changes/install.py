"""Puts the changes around the hooks that measure, so that those see the job as it is changed."""

from __future__ import annotations

from . import autocast, loader, slide_reads

#: By library: what goes inside the measuring hooks, and what goes around them.
INSIDE = {"openslide": ((slide_reads.READER, slide_reads.install_reader),)}
AROUND = {
    "openslide": ((slide_reads.CACHE, slide_reads.install_cache),),
    "torch": ((autocast.HOOK, autocast.install), (loader.HOOK, loader.install)),
}
