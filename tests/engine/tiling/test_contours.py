import json
from pathlib import Path

import pytest

from wsiprof import InputError
from wsiprof.engine.slides.header import Level, SlideHeader
from wsiprof.engine.tiling.masks import contours, geojson
from wsiprof.engine.tiling.masks.read import read_mask
from wsiprof.inputs.coords_and_masks import MASK, find_companion
from wsiprof.inputs.slide_names import SlideEntry

HEADER = SlideHeader("/a.svs", "aperio", (Level(0, 2000, 1500, 1, None),), None, False, 1)


def box(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def polygon(*rings):
    return {"type": "Polygon", "coordinates": rings}


def feature(geometry):
    properties = {"objectType": "annotation", "measurements": {"Area": float("nan")}}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def collection(*geometries):
    return {"type": "FeatureCollection", "features": [*map(feature, geometries)]}


def write(content, name="a.geojson", encoding="utf-8"):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return name


RING, ISLAND = (box(100, 100, 400, 400), box(200, 200, 300, 300)), box(1900, 1400, 2050, 1550)
BOTH = {"type": "MultiPolygon", "coordinates": [RING, [ISLAND]]}
LINE = {"type": "LineString", "coordinates": [[0, 0], [900, 900]]}


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (collection(polygon(*RING), polygon(ISLAND), None, LINE, polygon()), "utf-8"),
        ([feature(BOTH), feature(polygon(box(100, 100, 200, 300)))], "utf-8-sig"),
        (feature({"type": "GeometryCollection", "geometries": [BOTH]}), "utf-16"),
        (collection(polygon(*RING), polygon([[*xy, 0] for xy in ISLAND[:0:-1]])), "utf-8"),
    ],
)
def test_every_form_gives_the_same_tiles(prepare, content, encoding):
    prepared = prepare(mask=write(content, encoding=encoding), min_tissue=0.01)
    around = [[x, y] for y in (100, 200, 300) for x in (100, 200, 300) if (x, y) != (200, 200)]
    assert (prepared.coords.tolist(), prepared.notices) == ([*around, [1900, 1400]], [])


def test_areas_are_right_and_an_island_in_a_hole_counts():
    triangle = [[1000.5, 100], [1900, 333], [1200, 1400]]
    shapes = collection(polygon(box(225, 225, 275, 275)), polygon(*RING), polygon(triangle))
    area = 50**2 + 300**2 - 100**2 + (899.5 * 1300 - 199.5 * 233) / 2
    share = read_mask(write(shapes), HEADER, 8).share_of(HEADER.levels[0])
    assert share == pytest.approx(area / (2000 * 1500), rel=1e-3)


def test_an_empty_collection_gives_no_tiles(prepare):
    prepared = prepare(mask=write(collection()))
    assert prepared.facts.tiles == 0
    assert prepared.notices[0].endswith("gives 0 tiles: a.geojson outlines no tissue")


def test_a_folder_has_a_slides_contours_and_a_picture_goes_first():
    slide = SlideEntry("/slides/a.svs", "a")
    assert find_companion(MASK, str(Path(write([])).parent), slide) == "a.geojson"
    Path("a_mask.png").touch()
    assert find_companion(MASK, ".", slide) == "a_mask.png"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (polygon(box(0, 0, 4000, 100)), r"reaches \(4000, 0\), far outside a.svs at 2,000 x 1,500"),
        (polygon(box(0, -1e300, 100, 100)), "far outside"),
        (polygon([[1, 2], [3]]), "a Polygon has bad coordinates"),
        ({"type": "Polygon"}, "a Polygon has bad coordinates"),
        ({"type": "FeatureCollection"}, "has no features"),
        ({"type": "Topology"}, "'Topology' is no kind of geometry"),
        (collection(LINE), "only points or lines"),
        (json.dumps(BOTH)[:-9], "is not GeoJSON: Input data was truncated"),
        ('{"type":"Feature","geometry":' * 5000, "is not GeoJSON"),
    ],
    ids=range(9),
)
def test_bad_contours_are_refused(content, message):
    with pytest.raises(InputError, match=message):
        read_mask(write(content), HEADER, 8)


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(contours, "MAX_CROSSINGS", 100)
    with pytest.raises(InputError, match="too intricate"):
        read_mask(write(BOTH), HEADER, 8)
    monkeypatch.setattr(geojson, "MAX_POINTS", 10)
    with pytest.raises(InputError, match="over the limit of 10 points"):
        read_mask("a.geojson", HEADER, 8)
