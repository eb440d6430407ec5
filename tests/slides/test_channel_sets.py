"""Images that are stored as one file per channel."""

import logging
import shutil
from pathlib import Path

import histozoo
import numpy as np
import pytest
import tifffile
from helpers.data import get_data_path
from helpers.files import read_table
from helpers.patches import load_ihc_image
from helpers.vendor_writers import write_ndpi
from histozoo import HistozooError, open_slide
from histozoo.slides.discovery import find_images, strip_extensions
from histozoo.slides.fingerprint import compute_fingerprint
from histozoo.slides.opening import _open_raw_image
from histozoo.tables.sample_sheet import SampleSheet
from PIL import Image

GUIDS = ("E94C24BD-45E4-450A-9919-257C714278F7", "094C24BD-45E4-450A-9919-257C714278F8")


def make_plane(seed, size=(48, 64), dtype=np.uint16):
    generator = np.random.default_rng(seed)
    plane = generator.integers(2, 12, size)
    plane[8 + seed : 20 + seed, 10:22] += 200
    return plane.astype(dtype)


def write_planes(directory, names, **options):
    directory.mkdir(exist_ok=True)
    for seed, name in enumerate(names):
        tifffile.imwrite(directory / name, make_plane(seed), **options)


def make_pseudo_colour(seed, colour, size=(48, 64)):
    return make_plane(seed, size, np.uint8)[..., None] * np.array(colour, np.uint8)


def read_channels(path, depth=0):
    raw_image = _open_raw_image(path)
    level = raw_image.levels[0]
    channels = range(len(raw_image.channel_names))
    rows = [
        np.hstack([raw_image.read_tile(level, row, column, [depth], channels) for column in range(level.grid_shape[1])])
        for row in range(level.grid_shape[0])
    ]
    raw_image.close()
    return raw_image, np.moveaxis(np.vstack(rows), 2, 0)


def find_image_names(directory):
    return sorted(strip_extensions(path.name) for path in find_images([directory]))


@pytest.mark.parametrize(
    ("pattern", "tokens", "expected_name", "expected_channels"),
    [
        ("s1_{}.tif", ["DAPI", "c-Fos", "Calbindin", "p-Tau"], "s1", None),
        ("rat 3 {} 20x.TIF", ["Hoechst 33342", "Alexa 488"], "rat 3 20x", None),
        ("{}_1.tif", ["dapi", "gfp"], "1", None),
        ("{}.tif", ["DAPI", "NeuN"], "DAPI+NeuN", None),
        ("s1_{}.tif", ["DAPI", "NeuN_AF488"], "s1", None),
        ("s1_{}.tif", ["GFAP", "Iba1"], "s1", None),
        ("s1_{}.tif", ["405", "488", "561"], "s1", None),
        ("s1.tif ({}).tif", ["blue", "green"], "s1", None),
        ("DAPI_NeuN_z00_{}.tif", ["ch00", "ch01"], "DAPI_NeuN_z00", None),
        ("Image_XY01_{}.tif", ["CH1", "CH3"], "Image_XY01", None),
        ("s1_{}_ORG.tif", ["c1", "c2"], "s1_ORG", None),
        ("scan_s2{}.tif", ["c1", "c2"], "scan_s2", None),
        ("s1_{}Z001.tif", ["C001", "C002"], "s1Z001", None),
        ("r01c02f01p01-{}sk1fk1fl1.tiff", ["ch1", "ch2"], "r01c02f01p01sk1fk1fl1", None),
        ("{}-s1 DAPI.tif", ["C1", "C3"], "s1 DAPI", None),
        ("MAX_{}-s1.tif", ["C1", "C2"], "MAX-s1", None),
        ("s1_{}.tif", ["ch1_NeuN", "ch2_DAPI"], "s1", ["NeuN", "DAPI"]),
        ("a_{}_s1.TIF", ["w1DAPI", "w2Confocal 488"], "a_s1", ["DAPI", "Confocal 488"]),
        ("plate_E07_s1_{}.tif", ["w1", "w2"], "plate_E07_s1", None),
        ("E07_{}.tif", [f"w1{GUIDS[0]}", f"w2{GUIDS[1]}"], "E07", ["w1", "w2"]),
    ],
)
def test_channel_files_merge_into_one_image(tmp_path, caplog, pattern, tokens, expected_name, expected_channels):
    write_planes(tmp_path, map(pattern.format, tokens))
    with caplog.at_level(logging.INFO, "histozoo"):
        (path,) = find_images([tmp_path])
    raw_image, values = read_channels(Path(str(path)))
    assert (strip_extensions(path.name), raw_image.channel_names) == (expected_name, expected_channels or tokens)
    assert raw_image.is_fluorescence
    assert np.array_equal(values, [make_plane(seed) for seed in range(len(tokens))])
    assert path.name in caplog.text


@pytest.mark.parametrize(
    "stems",
    [
        "mouse_1 mouse_2",
        "a_left a_right",
        "s1_DAPI s2_DAPI",
        "DAPI_1 DAPI_2",
        "s1_DAPI s1_DAPI2",
        "s1_DAPI s1_2",
        "s1_DAPI s1_HE",
        "DAPI_1 mouse_1",
        "cortex_GFP cortex_Cre",
        "s1_NeuN_DAPI s1_GFAP_DAPI",
        "s1_ch00 s2_ch00",
        "s1_ch00 s2_ch01",
        "img_405 img_406 img_488",
        "mouse_w1 mouse_w2",
        "plate_c1 plate_c2",
        "x_b1 x_c1 x_c2",
        "x_c3 x_c4",
        "x_c1_DAPI x_c2_DAPI",
        "C1_cortex C2_cortex",
        "C1-cortex C2-cortex T1-cortex",
        "tile_r1c1 tile_r1c2",
    ],
)
def test_unrelated_names_stay_separate(tmp_path, stems):
    write_planes(tmp_path, [f"{stem}.tif" for stem in stems.split()])
    assert find_image_names(tmp_path) == sorted(stems.split())


@pytest.mark.parametrize("tokens", [("HE", "Ki67"), ("DAPI", "Ki67"), ("c1", "c2"), ("ch1", "ch2"), ("CD3", "CD8")])
def test_brightfield_images_stay_separate(tmp_path, tokens):
    for index, token in enumerate(tokens):
        Image.fromarray(load_ihc_image()[100 * index :][:100, :100]).save(tmp_path / f"s1_{token}.jpg")
    assert len(find_image_names(tmp_path)) == 2


def test_grey_brightfield_and_equal_pseudo_colours_stay_separate(tmp_path):
    for seed in (1, 2):
        tifffile.imwrite(tmp_path / f"a_c{seed}.tif", 255 - make_plane(seed))
        tifffile.imwrite(tmp_path / f"b_c{seed}.tif", make_pseudo_colour(seed, (0, 0, 1)))
    assert find_image_names(tmp_path) == ["a_c1", "a_c2", "b_c1", "b_c2"]


def test_mismatched_size_or_scale_stays_separate(tmp_path):
    write_planes(tmp_path, ["s1_DAPI.tif", "s1_NeuN.tif"])
    tifffile.imwrite(tmp_path / "s1_GFAP.tif", make_plane(0, (48, 60)))
    for name, resolution in (("s2_DAPI.tif", 2), ("s2_NeuN.tif", 4)):
        write_planes(tmp_path, [name], imagej=True, resolution=(resolution,) * 2, metadata={"unit": "um"})
    assert find_image_names(tmp_path) == ["s1", "s1_GFAP", "s2_DAPI", "s2_NeuN"]
    with pytest.raises(HistozooError, match="differ in size"):
        open_slide(tmp_path / "s1_{DAPI,GFAP}.tif")


def test_overlapping_set_names_stay_distinct(tmp_path):
    patterns = ["s1_{}.tif", "s1_2_{}.tif", "s1_{}_2.tif", "s1_{}-3.tif", "x_c1_{}.tif", "x_c2_{}.tif"]
    write_planes(tmp_path, [pattern.format(dye) for pattern in patterns for dye in ("DAPI", "NeuN")])
    assert {path.name for path in find_images([tmp_path])} == {pattern.format("{DAPI,NeuN}") for pattern in patterns}


@pytest.mark.parametrize("tokens", [("CH1", "CH2"), ("c1", "c2")])
def test_pseudo_colour_set_skips_composites_and_masks(tmp_path, tokens):
    """Each pseudo-colour file is read as one channel of intensities."""
    planes = [make_pseudo_colour(0, (0, 0, 1)), make_pseudo_colour(1, (1, 1, 0))]
    for token, pixels in zip((*tokens, "Overlay", "merge"), [*planes, sum(planes), sum(planes)], strict=True):
        Image.fromarray(pixels).save(tmp_path / f"s1_{token}.png")
    for name in ("s1_mask.png", f"s1_{tokens[0]}_cp_masks.png", f"s1_{tokens[1]}_cp_masks.png"):
        Image.fromarray(make_plane(0)).save(tmp_path / name)
    (path,) = find_images([tmp_path])
    assert np.array_equal(read_channels(path)[1], [make_plane(0), make_plane(1)])


def test_stacks_with_different_tiles_and_bit_depths(tmp_path):
    stacks = [np.stack([make_plane(0), make_plane(1)]), np.stack([make_plane(2), make_plane(3)]).astype(np.uint8)]
    tifffile.imwrite(tmp_path / "s1_DAPI.tif", stacks[0] * 100, tile=(32, 48))
    tifffile.imwrite(tmp_path / "s1_NeuN.tif", stacks[1], rowsperstrip=7, compression="zlib")
    (path,) = find_images([tmp_path])
    assert np.array_equal(read_channels(path, depth=1)[1], [stacks[0][1] * 100, stacks[1][1]])


def test_explicit_files_merge_only_with_each_other(tmp_path):
    write_planes(tmp_path, ["s1_DAPI.tif", "s1_NeuN.tif", "s1_GFAP.tif"])
    assert find_images([tmp_path / "s1_DAPI.tif"]) == [tmp_path / "s1_DAPI.tif"]
    assert find_images([tmp_path / "s1_NeuN.tif", tmp_path / "s1_DAPI.tif"]) == [tmp_path / "s1_{DAPI,NeuN}.tif"]


def test_set_fingerprint_depends_on_content_only(tmp_path):
    """The fingerprint changes with each channel file, and not with the directory."""

    def compute_set_fingerprint(directory):
        with open_slide(directory / "s1_{DAPI,NeuN}.tif") as slide:
            return compute_fingerprint(slide)

    write_planes(tmp_path / "a", ["s1_DAPI.tif", "s1_NeuN.tif"])
    fingerprints = [compute_set_fingerprint(tmp_path / "a")]
    directory = (tmp_path / "a").rename(tmp_path / "b")
    assert compute_set_fingerprint(directory) == fingerprints[0]
    for name in ("s1_DAPI.tif", "s1_NeuN.tif"):
        tifffile.imwrite(directory / name, make_plane(5))
        fingerprints.append(compute_set_fingerprint(directory))
    assert len(set(fingerprints)) == 3
    (directory / "s1_NeuN.tif").unlink()
    with pytest.raises(HistozooError, match=r"s1_NeuN\.tif does not exist"):
        compute_set_fingerprint(directory)


@pytest.mark.parametrize("has_ndpis", [False, True])
def test_ndpi_set(tmp_path, has_ndpis):
    names = ["test3-DAPI 2 (387) .ndpi", "test3-FITC 2 (485).ndpi"]
    for seed, (name, colour) in enumerate(zip(names, [(0, 0, 1), (0, 1, 0)], strict=True)):
        write_ndpi(tmp_path, make_pseudo_colour(seed, colour, (256, 256)), 0.5).rename(tmp_path / name)
    if has_ndpis:
        lines = ["[NanoZoomer Digital Pathology Image Set]", "NoImages=2", f"Image0={names[0]}", f"Image1={names[1]}"]
        (tmp_path / "test3.ndpis").write_text("\r\n".join(lines) + "\r\n", newline="")
    (path,) = find_images([tmp_path])
    raw_image, values = read_channels(path)
    assert (strip_extensions(path.name), raw_image.channel_names) == ("test3", ["DAPI 2 (387)", "FITC 2 (485)"])
    assert raw_image.mpp == pytest.approx((0.5, 0.5))
    assert len(raw_image.levels) == 2
    assert abs(values.astype(int) - [make_plane(seed, (256, 256)) for seed in (0, 1)]).mean() < 4
    (tmp_path / names[1]).unlink()
    with pytest.raises(HistozooError, match="FITC"):
        open_slide(path)


def test_ndpis_reads_real_channel_name(tmp_path):
    (tmp_path / "a-1.ndpi").symlink_to(get_data_path("slides/test3-TRITC 2 (560).ndpi"))
    (tmp_path / "a.ndpis").write_text("[NanoZoomer Digital Pathology Image Set]\nNoImages=1\nImage0=a-1.ndpi\n")
    (path,) = find_images([tmp_path])
    with open_slide(path) as slide:
        assert (path.name, slide.channels, slide.size) == ("a.ndpis", ["TRITC 2 (560)"], (4864, 3968))


@pytest.mark.parametrize("names", [["s1"], ["s1.tif"], ["s1_NeuN.tif"], ["s1_DAPI", "s1_NeuN"], ["s1_{DAPI,NeuN}.tif"]])
def test_sample_sheet_matches_set_or_files(tmp_path, names):
    write_planes(tmp_path, ["s1_DAPI.tif", "s1_NeuN.tif"])
    sample_sheet = tmp_path / "sheet.tsv"
    sample_sheet.write_text("slide\tmouse\n" + "".join(f"{name}\tM1\n" for name in names))
    images = find_images([tmp_path])
    assert SampleSheet(sample_sheet).assign_all_images(images).patients == {images[0]: "M1"}
    assert list(SampleSheet(sample_sheet).find_missing_images([*names, "s2"], [tmp_path / "other.tif"])) == ["s2"]


def test_detect_counts_one_section(tmp_path):
    shutil.copytree(get_data_path("misread/one_file_per_channel"), tmp_path / "in")
    (summary,) = histozoo.detect(tmp_path / "in", tmp_path / "out")
    intensities = np.array([float(row["mean_NeuN"]) for row in read_table(tmp_path / "out/section1/cells.csv")])
    assert (len(intensities), np.sum(intensities > intensities.max() / 2)) == (30, 10)
    with open_slide(summary.slide) as slide:
        assert (slide.channels, slide.mpp) == (["DAPI", "NeuN"], 0.5)
