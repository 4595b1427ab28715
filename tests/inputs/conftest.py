import pytest

from wsiprof.config import Settings
from wsiprof.engine.prepare import SlideRequest, prepare_slide


@pytest.fixture
def prepare(slide):
    def prepare(path=slide, size=100, max_tiles=None, id=None, **settings):
        request = SlideRequest(0, str(path), Settings(**settings), size, 16, 1, max_tiles, id=id)
        return prepare_slide(request)

    return prepare
