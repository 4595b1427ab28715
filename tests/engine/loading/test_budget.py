import pytest

from wsiprof.engine.loading import budget
from wsiprof.engine.loading.ring import batch_bytes
from wsiprof.engine.planning.prepare import SlideRequest, prepare_slide
from wsiprof.settings import Settings
from wsiprof.units import GIB, MIB

from support import stained, write_slide


@pytest.mark.parametrize("block", [256, 1024, 4096])
@pytest.mark.parametrize("read_size", [224, 448])
def test_workers_and_ring_stay_under_two_gib(monkeypatch, block, read_size):
    monkeypatch.setattr(budget, "usable_memory", lambda: 128 * GIB)
    batch = batch_bytes(256, read_size)
    share = budget.divide_memory(16, (block, block), 35_000, read_size, 256, adjustable=True)
    assert share.ring_bytes + share.workers * (3 * block**2 + 24 * MIB) < 1.75 * GIB
    assert share.ring_bytes >= 6 * batch
    assert share.workers >= (16 if block < 4096 else 8)
    assert (
        budget.divide_memory(16, (block, block), 35_000, read_size, 256, adjustable=False).workers
        == 16
    )


def test_a_memory_limit_shrinks_the_ring_with_a_notice(monkeypatch):
    path = str(write_slide("a.tiff", stained(2000, 1500)))
    request = SlideRequest(0, path, Settings(overlap=0.9), 224, 256, 2, None)
    monkeypatch.setattr(budget, "usable_memory", lambda: GIB)
    slide = prepare_slide(request)
    assert slide.plan.peak_open_batches * batch_bytes(slide.plan.batch_size, 224) < 128 * MIB
    assert "batch buffers are held to 128 MiB" in slide.notices[-1]
