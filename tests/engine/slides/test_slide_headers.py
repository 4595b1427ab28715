"""Links, formats that are not read, and what a file says of its objective and its channels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

import wsiprof
from wsiprof.engine.slides.open import read_header
from wsiprof.errors import InputError
from wsiprof.record.engine.staging import staged

from in_process import embed, saved
from support import read_embeddings, stained
from tiff_kinds import RGB, write_kind
from vendor_slides import write_dicom, write_mrxs, write_series

pytestmark = pytest.mark.filterwarnings("ignore:OpenSlide reads")


def corner_of(path):
    ((_, tiles),) = wsiprof.read_tiles(path, [(0, 0)], 100, workers=0)
    return tiles.numpy()[0].astype(int)


def link(name, target):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(Path(target).resolve())
    return name


def test_a_link_to_an_mrxs_keeps_its_name():
    path = link("links/case.mrxs", write_mrxs("store/m.mrxs", RGB))
    assert read_header(path).path == path
    assert np.abs(corner_of(path) - RGB[:100, :100]).mean() < 8


@pytest.mark.parametrize("stage", [None, "."])
def test_linked_slides_of_many_files_give_the_embeddings_of_their_targets(stage):
    targets = [write_mrxs("store/m.mrxs", stained(256, 256))]
    if not stage:
        targets.append(write_dicom("store", stained(256, 256))[1])
    embed(*targets, embeddings="direct")
    links = [link(f"links/{Path(target).name}", target) for target in targets]
    with staged(links, stage) as (paths, _):
        embed(*paths)
    assert saved() == saved("direct")
    for name in saved():
        ours, theirs = (read_embeddings(f"{folder}/{name}")[0] for folder in ("out", "direct"))
        assert len(ours) == 16 and np.array_equal(ours, theirs)


def test_a_link_to_one_dicom_level_opens_the_whole_slide():
    path = link("links/a.dcm", write_series("store", [(RGB, 0.5), (RGB[::2, ::2], 1)])[1])
    assert (read_header(path).stated_mpp, len(read_header(path).levels)) == (0.5, 2)
    assert np.abs(corner_of(path) - RGB[:100, :100]).mean() < 8


def test_links_that_lie_together_serve_where_their_targets_are_scattered():
    files = [*write_series("s", [(RGB, 0.5), (RGB[::2, ::2], 1)]), write_mrxs("s/m.mrxs", RGB)]
    for number, file in enumerate(files):
        Path(str(number)).mkdir()
        link(file, shutil.move(file, str(number)))
    assert len(read_header(str(files[1])).levels) == 2
    assert read_header("s/m.mrxs").vendor == "mirax"


def test_a_lone_mrxs_names_its_data_folder():
    shutil.copy(write_mrxs("store/m.mrxs", RGB), "m.mrxs")
    with pytest.raises(InputError, match=f"data folder {Path('m').resolve()} is missing"):
        read_header("m.mrxs")


def test_a_format_that_is_not_read_is_named_even_if_it_looks_like_a_tiff():
    write_kind("a.vsi", "jpeg", tile=(64, 64))
    Path("a.ome.zarr").mkdir()
    for path, kind in (("a.vsi", "Olympus VSI"), ("a.ome.zarr", "OME-Zarr")):
        with pytest.raises(InputError, match=f"{kind} format.*convert it"):
            read_header(path)


def ome(objectives, settings=""):
    listed = "".join(f'<Objective ID="O{n}" NominalMagnification="{m}"/>' for n, m in objectives)
    return (
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
        f'<Instrument>{listed}</Instrument><Image>{settings}<Pixels DimensionOrder="XYCZT"'
        ' Type="uint8" SizeX="150" SizeY="110" SizeC="3" SizeZ="1" SizeT="1">'
        '<Channel SamplesPerPixel="3"/><TiffData/></Pixels></Image></OME>'
    )


@pytest.mark.parametrize("tile", [None, (64, 64)])
@pytest.mark.parametrize(
    ("description", "power"),
    [
        ("Aperio Image Library\n150x110|AppMag = 40|MPP = 0.25", 40),
        ("Aperio Image Library\n150x110|AppMag = 0", None),
        ("Aperio Image Library\n150x110|AppMag = high", None),
        ("<PerkinElmer-QPI-ImageDescription><Objective>20x</Objective>", 20),
        (ome([(0, 20.0)]), 20),
        (ome([(0, 2.5), (1, 40)], '<ObjectiveSettings ID="O1"/>'), 40),
        (ome([(0, 2.5), (1, 40)]), None),
        (ome([(0, "nan")]), None),
    ],
)
def test_the_objectives_power(description, power, tile):
    path = write_kind("a.tiff", "lzw", tile=tile, description=description)
    assert read_header(path).objective_power == power


def write_channels(pixels, **channel):
    options = {"photometric": "minisblack", "metadata": {"axes": "CYX", "Channel": channel}}
    tifffile.imwrite("a.ome.tiff", pixels.transpose(2, 0, 1), **options)
    return "a.ome.tiff"


@pytest.mark.parametrize(
    "channel", [{"Name": ["Blue", "Green", "Red"]}, {"Color": [65535, 16711935, -16776961]}]
)
def test_grey_channels_that_name_their_colours_are_put_in_order(channel):
    path = write_channels(RGB[..., ::-1], **channel)
    assert np.array_equal(corner_of(path), RGB[:100, :100])
    assert not read_header(path).notices


def test_three_dyes_are_not_taken_for_colours():
    with pytest.raises(InputError, match="fluorescence"):
        read_header(write_channels(RGB, Name=["DAPI", "CD3", "CD20"]))


@pytest.mark.parametrize("name", ["region 2", "macro image"])
def test_a_second_scanned_region_is_not_left_out_in_silence(name):
    with tifffile.TiffWriter("a.ome.tiff") as file:
        file.write(stained(1500, 1100), metadata={"PhysicalSizeX": 0.5})
        file.write(stained(1024, 1100), metadata={"PhysicalSizeX": 0.5, "Name": name})
    if name == "macro image":
        assert read_header("a.ome.tiff").levels[0].width == 1500
        return
    with pytest.raises(InputError, match="several scanned regions; save each"):
        read_header("a.ome.tiff")
