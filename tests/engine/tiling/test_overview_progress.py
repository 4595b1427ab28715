import pytest

from wsiprof.engine.slides.open import read_header
from wsiprof.engine.tiling import overview

from support import stained, write_slide


@pytest.mark.parametrize(("try_blocks", "pieces"), [(True, 3), (False, 2)])
def test_each_piece_of_an_overview_reports_progress(try_blocks, pieces):
    header, seen = read_header(str(write_slide("a.tiff", stained(2300, 256)))), []
    with overview.reporting_progress(seen.append):
        overview.build_overview(header, 4, threads=2, try_blocks=try_blocks)
    overview.build_overview(header, 4, try_blocks=try_blocks)
    assert seen == [(n + 1) / pieces for n in range(pieces)]
