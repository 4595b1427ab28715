import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from wsiprof import InputError
from wsiprof.engine.slides.open import read_header
from wsiprof.engine.tiling import opening
from wsiprof.engine.tiling.selection import read_size
from wsiprof.settings import Settings

from support import openslide_tiles, read_embeddings, record, shared_slide, stained, write_slide

# For the 2000 x 1500 px slide `tissue`: out of order, off any grid, repeated and overhanging.
POINTS = [[1201, 803], [3, 5], [1201, 803], [1990, 1490], [-20, 402]]
CLAM = {"patch_level": 1, "patch_size": 64, "level_dim": [500, 375], "name": "tissue"}
TRIDENT = {"patch_size": 64, "patch_size_level0": 512, "name": "tissue", "level0_width": 2000}
TRIDENT |= {"level0_height": 1500, "level0_magnification": 40, "target_magnification": 5}
TILING = {"read_level": 1, "read_tile_size_px": 111, "tile_size_lv0": 444}
NESTED = {
    "provenance": {"sample_id": "tissue", "image_path": "/data/tissue.tiff"},
    "slide": {"dimensions": [2000, 1500], "level_downsamples": [1.0, 4.0]},
    "tiling": TILING | {"requested_tile_size_px": 56, "n_tiles": 5},
}
FLAT = TILING | {"sample_id": "tissue", "target_tile_size_px": 56, "num_tiles": 5}


def h5(fields, points=POINTS, **changes):
    with h5py.File("c.h5", "w") as file:
        attributes = {
            name: value for name, value in (fields | changes).items() if value is not None
        }
        file.create_dataset("coords", data=points).attrs.update(attributes)
    return "c.h5"


def hs2p(meta, points=POINTS):
    if meta is not None:
        Path("c.coordinates.meta.json").write_text(json.dumps(meta), "utf-8-sig")
    if points is None:
        return "c.coordinates.meta.json"
    x, y = np.transpose(points)
    np.savez_compressed("c.coordinates.npz", x=x, y=y, tile_index=np.arange(len(x)))
    return "c.coordinates.npz"


def npy(points):
    np.save("c.npy", points)
    return "c.npy"


def csv(text):
    Path("c.csv").write_text(text, newline="")
    return "c.csv"


@pytest.mark.parametrize(
    ("write", "settings", "level", "size"),
    [
        (lambda: h5(CLAM), {}, 1, 64),
        (lambda: h5(CLAM), {"level": 1}, 1, 64),
        (lambda: h5(CLAM), {"mpp": 2.0}, 1, 64),
        (lambda: h5(TRIDENT), {}, 1, 128),
        (lambda: h5(TRIDENT, patch_size_level0=None, target_magnification=20), {}, 0, 128),
        (lambda: h5({}), {"level": 1, "tile_size": 100}, 1, 100),
        (lambda: hs2p(NESTED), {}, 1, 111),
        (lambda: hs2p(FLAT), {}, 1, 111),
        (lambda: npy(np.asfortranarray(POINTS, ">f4")), {"mpp": 1.0}, 0, 200),
        (lambda: npy(POINTS), {"level": 1}, 1, 100),
    ],
)
def test_each_tools_units_are_read_and_its_points_kept(
    prepare, slide, write, settings, level, size
):
    prepared = prepare(coords=(path := write()), **settings)
    assert (prepared.facts.level, prepared.facts.read_size) == (level, size)
    assert prepared.facts.tile_mpp == pytest.approx(0.5 * 4**level * size / 100)
    assert prepared.coords.tolist() == POINTS and all("--like" in each for each in prepared.notices)
    assert prepared.facts.tiles_from == str(Path(path).absolute())
    header = read_header(str(slide))
    assert read_size(header, "tissue", Settings(coords=path, **settings), 100) == size


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n300,5\n0,1024\n",
        "300,5\n0,1024",
        "x\ty\n300\t5\n0\t1\xa0024",
        "\ufeffTiles of A\r\n\r\n;Y;X\r\n0;5,0;300,0\r\n;;\r\n1;1024;0\r\n",
        "3.000e+02 5.000e+00\n0.000e+00 1.024e+03\n",
        "# x y\n300 5\n# note\n0 1024\n",
        "x (µm),y (µm),X (px),Y [pixels]\n1,1,300,5\n2,2,0,1024\n",
        "slide_id,x,y\ntissue,300,5\ntissue.1,7,7\nC:\\in\\tissue.svs,0,1024\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(prepare, text):
    assert prepare(coords=csv(text)).coords.tolist() == [[300, 5], [0, 1024]]


@pytest.mark.parametrize(
    ("write", "settings", "message"),
    [
        (lambda: h5(CLAM, level_dim=[600, 375]), {}, "level 1 of 600 x 375 px.* 500 x 375"),
        (lambda: h5(CLAM, patch_level=2), {}, "is for level 2"),
        (lambda: h5(CLAM, level_dim=None, name="b"), {}, "the slide 'b', not 'tissue'"),
        (lambda: h5(CLAM, patch_level=None), {}, "lack the attribute patch_level"),
        (lambda: h5(CLAM, patch_size=None), {}, "lack the attribute patch_size,"),
        (lambda: h5(CLAM, patch_size=-1), {}, "bad attribute.*patch_size"),
        (lambda: h5(CLAM, patch_size=20_000), {}, "over the limit"),
        (lambda: h5(CLAM), {"level": 0}, "level 1, not 0; drop --level"),
        (lambda: h5(CLAM), {"mpp": 0.5}, "2 µm/px, not 0.5; drop --mpp"),
        (lambda: h5({}), {"level": 0}, "lacks the attributes patch_size and patch_level"),
        (lambda: h5(TRIDENT, level0_width=2001), {}, "2,001 x 1,500 px.* 2,000 x 1,500"),
        (lambda: hs2p(FLAT | {"sample_id": "b"}), {}, "the slide 'b'"),
        (lambda: hs2p(FLAT | {"tile_size_lv0": 222}), {}, "downsample 2, but .* at 4"),
        (lambda: hs2p(FLAT | {"read_level": None}), {}, "lacks read_level"),
        (lambda: hs2p(NESTED, POINTS[:2]), {}, "has 2 tiles, but .* describes 5"),
        (lambda: hs2p(NESTED, None), {}, "is not beside it"),
        (lambda: hs2p(None), {}, r"lacks c\.coordinates\.meta\.json"),
        (lambda: npy([[0, 0], [0, 1500]]), {}, r"1 of the 2 tiles .* \(0, 1500\), lie outside"),
        (lambda: npy([[-100, 0]]), {}, "lie outside"),
        (lambda: npy([[0.5, 0]]), {}, "whole pixels"),
        (lambda: npy([[np.nan, 0]]), {}, "whole pixels"),
        (lambda: npy([[1, 2, 3]]), {}, r"shape \(1, 3\)"),
        (lambda: npy(np.array([[{}, {}]])), {}, "type object"),
        (lambda: csv("row,col\n1,2\n"), {}, "no columns named x and y"),
        (lambda: csv("x;y\n1.000;0\n"), {}, "line 2: '1.000' may have thousands"),
        (lambda: csv("x,y\n1,2\n3\n"), {}, "line 3: '' is not a position"),
        (lambda: csv("slide_id,x,y\nb,1,2\n"), {}, "no row for 'tissue', only .* 'b'"),
        (lambda: csv("x (µm),y (µm)\n1,2\n"), {}, "x is in 'µm'; give pixels"),
        (lambda: csv("0,1\n5,5\n"), {}, "pandas"),
    ],
)
def test_coordinates_that_do_not_fit_are_refused_with_the_mismatch(
    prepare, write, settings, message
):
    with pytest.raises(InputError, match=message):
        prepare(coords=write(), **settings)


def test_another_name_is_a_notice_unless_that_slide_is_there(prepare, slide):
    path, coords = shutil.copy(slide, "renamed.tiff"), h5(CLAM)
    assert "names the slide 'tissue'" in prepare(path, coords=coords).notices[0]
    write_slide("tissue.tiff", stained(64, 64))
    with pytest.raises(InputError, match="'tissue', not 'renamed'"):
        prepare(path, coords=coords)
    assert prepare(path, coords=coords, id="tissue").notices == []


@pytest.mark.parametrize("other", ["tissue.tiff", "tissue.svs", "in/tissue.tif"])
def test_the_named_slide_is_told_from_this_one_by_its_content(prepare, slide, other):
    Path("in").mkdir()
    path, coords = shutil.copy(slide, "renamed.tiff"), h5(CLAM)
    settings = {"coords": coords, "slide": (path, "in")}
    data = Path(shutil.copy(slide, other)).read_bytes()
    assert "names the slide 'tissue'" in prepare(path, **settings).notices[0]
    Path(other).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(InputError, match="'tissue', not 'renamed'"):
        prepare(path, **settings)
    settings["coords"] = shutil.copy(npy(POINTS), "tissue.npy")
    assert "named after another slide" in prepare(path, **settings).notices[0]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: h5(CLAM, name="b"), "the slide 'b', not 'tissue'.* sample_id"),
        (lambda: h5(CLAM, slide_fingerprint="0"), "made from another file.* slide_fingerprint"),
        (lambda: shutil.copy(npy(POINTS), "other.npy"), "named after another slide.* name it"),
    ],
)
def test_what_may_be_another_slides_is_timed_but_never_embedded(prepare, slide, write, message):
    path, coords = shutil.copy(slide, "tissue.tiff"), write()
    write_slide("other.tiff", stained(64, 64))
    assert len(prepare(path, coords=coords).notices) == 1
    with pytest.raises(InputError, match=message):
        prepare(path, coords=coords, embeddings="e")


def test_a_fingerprint_that_matches_outweighs_an_old_name(prepare, slide):
    coords = h5(CLAM, name="b", slide_fingerprint=prepare().facts.fingerprint)
    assert prepare(coords=coords, embeddings="e").notices == []


def test_flags_that_do_not_apply_get_a_notice(prepare):
    settings = {"overlap": 0.5, "min_tissue": 1, "tile_size": 100, "mask": "gone.png"}
    prepared = prepare(coords=h5(CLAM), **settings)
    assert prepared.coords.tolist() == POINTS
    for flag, notice in zip(("overlap", "min-tissue", "tile-size"), prepared.notices, strict=True):
        assert f"--{flag}" in notice


def test_max_tiles_keeps_the_users_values_and_order(prepare):
    assert prepare(coords=h5(CLAM), max_tiles=4).coords.tolist() == [*POINTS[:3], POINTS[4]]


def test_hs2ps_description_alone_means_no_tiles(prepare):
    Path(hs2p(FLAT | {"num_tiles": 0}, None)).rename("tissue.coordinates.meta.json")
    prepared = prepare(coords=".")
    assert prepared.facts.tiles == 0
    assert "0 tiles: tissue.coordinates.meta.json lists none" in prepared.notices[0]


@pytest.mark.parametrize("name", ["c.h5", "c.npy", "c.npz"])
def test_a_tiny_file_that_declares_a_huge_array_is_refused_unread(prepare, name):
    def declare(file, *shape):
        header = {"descr": "<i8", "fortran_order": False, "shape": shape}
        with file:
            np.lib.format.write_array_header_1_0(file, header)

    with h5py.File("c.h5", "w") as file:
        file.create_dataset("coords", (10**12, 2), "i8", chunks=(1, 2))
    declare(Path("c.npy").open("wb"), 10**12, 2)  # noqa: SIM115
    with zipfile.ZipFile("c.npz", "w") as archive:
        for axis in "xy":
            declare(archive.open(f"{axis}.npy", "w"), 10**12)
    with pytest.raises(InputError, match="1,000,000,000,000 tiles, over the limit"):
        prepare(coords=name)


def test_damage_that_hangs_hdf5_is_refused(prepare):
    data = bytearray(Path(h5(CLAM)).read_bytes())
    first_text = data.index(b"GCOL") + 16
    data[first_text : first_text + 16] = bytes(16)
    Path("c.h5").write_bytes(data)
    with pytest.raises(InputError, match=r"c\.h5"):
        prepare(coords="c.h5")


def test_many_huge_tiles_are_refused_before_they_are_planned(prepare):
    with pytest.raises(InputError, match="times, over the limit"):
        prepare(coords=h5(CLAM, np.zeros((30_000, 2), int), patch_size=16_000))


def test_only_finding_tissue_pays_for_a_costly_overview(prepare, monkeypatch):
    path = write_slide("tissue.tiff", stained(512, 512))
    assert prepare(path).notices == []
    monkeypatch.setattr(opening, "COSTLY_PIXELS", 1000)
    tiled, given = prepare(path), prepare(path, coords=npy([[0, 0]]))
    assert 0 < tiled.facts.overview_ns < tiled.facts.tiling_ns
    assert "no pyramid, so its overview took" in tiled.notices[0]
    assert (given.facts.overview_ns, given.notices) == (None, [])
    assert given.map.thumbnail


@pytest.mark.parametrize(
    ("name", "tiles", "size", "first"),
    [("cmu.clam.h5", 50, 256, [320, 838]), ("cmu.coordinates.npz", 77, 224, [0, 57])],
)
def test_the_files_that_clam_and_hs2p_wrote(prepare, name, tiles, size, first):
    slide = shared_slide("CMU-1-Small-Region.svs")
    coords = str(slide.parent.parent / "coords" / name)
    prepared = prepare(slide, coords=coords)
    assert (prepared.facts.tiles, prepared.facts.read_size) == (tiles, size)
    assert prepared.coords[0].tolist() == first
    assert "names the slide 'cmu'" in prepared.notices[0]
    with pytest.raises(InputError, match="2,220 x 2,967"):
        prepare(coords=coords)


def test_embeddings_keep_the_order_and_serve_as_coordinates(prepare, slide):
    Path("means.py").write_text(
        "import torch\n"
        "def build(): return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())"
    )
    points = [[1200, 800], [4, 8], [1200, 800], [1900, 1400], [-20, 400]]
    flags = ["--model", "means:build", "--weights", "random", "--tile-size", 32, "--workers", 0]
    record("s.json", "--slide", slide, "--coords", h5(CLAM, points), "--embeddings", "e", *flags)
    features, coords, _ = read_embeddings("e/tissue.h5")
    means = openslide_tiles(slide, points, 64, level=1).mean(axis=(1, 2)) / 255
    assert coords.tolist() == points
    assert features == pytest.approx(
        (means - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225), abs=0.02
    )
    again = prepare(coords="e")
    assert (again.coords.tolist(), again.notices) == (points, [])
    assert (again.facts.level, again.facts.read_size) == (1, 64)
