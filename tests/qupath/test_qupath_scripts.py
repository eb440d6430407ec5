"""The exported Groovy scripts, run with QuPath's Groovy and OpenCV versions against stubs of its classes."""

import gzip
import json
import shutil
from itertools import product
from pathlib import Path

import histozoo
import imagecodecs
import numpy as np
import onnx
import pytest
import shapely
import tifffile
from helpers import vendor_writers
from helpers.files import parse_probabilities, read_table
from helpers.patches import load_ihc_image
from helpers.qupath import DEPENDENCY_VERSIONS, build_annotation, build_box_ring, build_image_entry, run_jobs
from helpers.slides import save_slide
from histozoo.cli.demos.neurons import simulate_section, write_class_annotations
from PIL import Image, ImageCms

pytestmark = pytest.mark.slow

SPECIAL_CLASS_NAMES = ["'); System.exit(3); ('", '${new File("made").text = 1}', 'gr\u00fcn "\\']
# Native, exactly the second level, downsampled, downsampled from the second level, and upsampled.
SLIDE_MPPS = [0.5, 0.125, 0.31, 0.1, 0.8]
OPENSLIDE_READER = {"args": []}
ICC_CONVERTING_READER = {"args": ["--icc-profile"]}
# Tolerances on probabilities. Inverting a blend, or another library's sRGB conversion, can be off by one grey level.
EXACT_TOLERANCE = 1e-5
ROUNDING_TOLERANCE = 0.02
# The file, its um/px, the model, QuPath's reader options (OpenSlide only if they have `args`), and the tolerance.
READER_CASES = {
    "unscanned": ("philips.tiff", 0.5, "tiles", OPENSLIDE_READER, EXACT_TOLERANCE),
    "philips-reduced": ("philips.tiff", 0.25, "tiles", OPENSLIDE_READER, EXACT_TOLERANCE),
    "unscanned-wrapped": ("gaps.tif", 0.5, "tiles", OPENSLIDE_READER | {"rotated": True}, EXACT_TOLERANCE),
    "unscanned-other-reader": ("gaps.tif", 0.5, "tiles", {}, EXACT_TOLERANCE),
    "black-photo": ("black.png", 0.5, "tiles", {}, EXACT_TOLERANCE),
    "cropped": ("leica.scn", 0.25, "tiles", OPENSLIDE_READER, EXACT_TOLERANCE),
    "svs-small-level": ("short.svs", 0.125, "tiles", OPENSLIDE_READER, EXACT_TOLERANCE),
    "svs-large-level": ("long.svs", 0.25, "tiles", OPENSLIDE_READER, ROUNDING_TOLERANCE),
    "svs-resampled": ("short.svs", 0.1, "tiles", OPENSLIDE_READER, EXACT_TOLERANCE),
    "ndpi-levels": ("hamamatsu.ndpi", 0.125, "tiles", OPENSLIDE_READER, EXACT_TOLERANCE),
    "uneven-level": ("uneven.svs", 0.2, "tiles", {}, EXACT_TOLERANCE),
    "profile-svs": ("adobe.svs", 0.5, "tiles", OPENSLIDE_READER, ROUNDING_TOLERANCE),
    "profile-applied-by-qupath": ("adobe.svs", 0.5, "tiles", ICC_CONVERTING_READER, ROUNDING_TOLERANCE),
    "profile-applied-wrapped": (
        "adobe.svs",
        0.5,
        "tiles",
        ICC_CONVERTING_READER | {"rotated": True},
        ROUNDING_TOLERANCE,
    ),
    "profile-svs-other-reader": ("adobe.svs", 0.5, "tiles", {}, ROUNDING_TOLERANCE),
    "profile-unreadable-by-openslide": ("adobe-png.svs", 0.5, "tiles", {}, ROUNDING_TOLERANCE),
    "profile-tiff": ("adobe.tif", 0.5, "tiles", {}, ROUNDING_TOLERANCE),
    "profile-bigtiff": ("adobe-big.tif", 0.5, "tiles", {}, ROUNDING_TOLERANCE),
    "profile-png": ("adobe.png", 0.5, "tiles", {}, ROUNDING_TOLERANCE),
    "profile-jpeg": ("adobe.jpg", 0.5, "tiles", {}, ROUNDING_TOLERANCE),
    "profile-srgb": ("srgb.png", 0.5, "tiles", {}, EXACT_TOLERANCE),
    "profile-unusable": ("lab.png", 0.5, "tiles", {}, EXACT_TOLERANCE),
    "ignored-svs": ("adobe.svs", 0.5, "stored", ICC_CONVERTING_READER, EXACT_TOLERANCE),
    "ignored-png": ("adobe.png", 0.5, "stored", {}, EXACT_TOLERANCE),
    "ignored-jpeg": ("adobe.jpg", 0.5, "stored", {}, ROUNDING_TOLERANCE),
}
CELL_COLOURS = {"dying": (1, 2, 3), "healthy": (200, 100, 50)}
# The left, top, right and bottom of each annotation, by its class.
BOUNDS_WITH_IGNORED_AREA = {"Tumor": (0, 0, 192, 192), "Ignore*": (64, 64, 200, 200)}
MODEL_WHITE = [236, 232, 240]
LAMP_GAINS = {"white": (1, 1, 1), "warm": (1, 0.95, 0.8), "dim": (0.7, 0.7, 0.7)}
# The model, the file, and the white point's source. The option is 1.5% from MODEL_WHITE, where the gains fade.
WHITE_POINT_OPTION = [236, 232, 236.5]
BALANCED_CASES = {
    f"{model}-{file}-{source}": (model, file, source)
    for model, file, source in [
        *product(
            ["calibrated", "cells"], map("".join, product(LAMP_GAINS, ["-photo.png", "-pyramid.svs"])), ["estimated"]
        ),
        *product(["calibrated", "cells"], ["warm-photo.png"], ["option"]),
        ("calibrated", "factor-5.png", "estimated"),
        ("calibrated", "low-confidence.png", "estimated"),
        ("calibrated", "no-background.png", "model"),
        ("calibrated", "one-tile.png", "model"),
    ]
}
BALANCED_REGION = (0, 0, 256, 128)


def copy_with_edited_card(source, target, edit_card):
    model = onnx.load(source)
    entry = next(item for item in model.metadata_props if item.key == "histozoo")
    card = json.loads(entry.value)
    edit_card(card)
    entry.value = json.dumps(card)
    onnx.save(model, target)


def build_texture(height, width):
    return np.pad(
        load_ihc_image()[:height, :width].clip(1, 254),
        ((0, max(height - 512, 0)), (0, max(width - 512, 0)), (0, 0)),
        "wrap",
    )


def write_edge_case_slides(directory):
    dark_pixels = build_texture(512, 512)
    dark_pixels[40:200, 40:200] = dark_pixels[300:330, :30] = 0
    dark_pixels[400:, :200] = 1
    vendor_writers.write_philips(directory, dark_pixels, 0.5, skipped_tile=(0, 1))
    vendor_writers.write_leica(directory, dark_pixels, 0.5)
    vendor_writers.write_ndpi(directory, dark_pixels, 0.5)
    # Its tiles are smaller than the stub's, so one of the stub's tiles is only partly scanned.
    with tifffile.TiffWriter(directory / "gaps.tif") as tiff:
        options = vendor_writers.LOSSLESS_TILES | {"tile": (128, 128)}
        tiles = (
            None if y < 256 < x else dark_pixels[y : y + 128, x : x + 128]
            for y, x in 128 * np.argwhere(np.ones((4, 4)))
        )
        tiff.write(tiles, shape=dark_pixels.shape, dtype=np.uint8, **options)
        tiff.write(vendor_writers.downsample_by_two(dark_pixels), subfiletype=1, **options)
    Image.fromarray(np.pad(build_texture(64, 64), ((0, 64), (0, 64), (0, 0)))).save(directory / "black.png")
    # The full-resolution levels are blank, so only the reduced levels give the expected result.
    for name, full, reduced in [
        ("short", (515, 2403), (128, 600)),
        ("long", (129, 8401), (64, 4200)),
        ("uneven", (330, 1500), (130, 600)),
    ]:
        vendor_writers.write_svs(
            directory / f"{name}.svs", [np.full((*full, 3), 200, np.uint8), build_texture(*reduced)], 0.5
        )

    pixels = build_texture(128, 256)
    adobe = imagecodecs.cms_profile("adobergb")
    vendor_writers.write_svs(directory / "adobe.svs", [pixels], 0.5, iccprofile=adobe)
    vendor_writers.write_svs(directory / "adobe-png.svs", [pixels], 0.5, "png", iccprofile=adobe)
    tifffile.imwrite(directory / "adobe.tif", pixels, iccprofile=adobe)
    tifffile.imwrite(directory / "adobe-big.tif", pixels, iccprofile=adobe, bigtiff=True, byteorder=">")
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    for name, profile in {
        "adobe.png": adobe,
        "adobe.jpg": adobe,
        "srgb.png": imagecodecs.cms_profile("srgb"),
        "lab.png": lab,
    }.items():
        Image.fromarray(pixels).save(directory / name, icc_profile=profile, quality=95, subsampling=0)


def write_lamp_images(directory):
    """Real tissue with background. The widths need Pillow's factors 2, 3 and 5, and a reduced level."""
    tissue = np.tile(load_ihc_image()[320:], (1, 9, 1))
    for lamp, gains in LAMP_GAINS.items():
        pixels = np.rint(tissue * gains).astype(np.uint8)
        Image.fromarray(pixels[:, :1100]).save(directory / f"{lamp}-photo.png", compress_level=1)
        padded = np.pad(pixels[:, :1100], ((0, 64), (0, 300), (0, 0)), constant_values=255)
        vendor_writers.write_svs(
            directory / f"{lamp}-pyramid.svs", [padded, vendor_writers.downsample_by_two(padded)], 0.5
        )
    for name, pixels in {
        "factor-5": tissue[:128] * LAMP_GAINS["warm"],
        "low-confidence": tissue[:, :512] * 0.17,
        "no-background": tissue[:, :512] * (1, 0.7, 1),
        "one-tile": tissue[:128, 300:428] * LAMP_GAINS["warm"],
    }.items():
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{name}.png", compress_level=1)
    with tifffile.TiffFile(shutil.copy(directory / "white-pyramid.svs", directory / "damaged.svs")) as tiff:
        offset = tiff.pages[-1].dataoffsets[-1]
    with (directory / "damaged.svs").open("r+b") as file:
        file.seek(offset)
        file.write(bytes(16))


def infer_balanced_cases(directory):
    copy_with_edited_card(
        directory / "tiles.onnx",
        directory / "calibrated.onnx",
        lambda card: card["patch"].update(calibrated=True, white_point=MODEL_WHITE),
    )
    write_lamp_images(directory)
    roi = directory / "region.geojson"
    histozoo.write_annotations(roi, [histozoo.Drawn(shapely.box(*BALANCED_REGION), "a")])
    for name, (model, file, source) in BALANCED_CASES.items():
        options = {"mpp": 0.5, "roi": roi, "mask": "none"}
        options["white_point"] = WHITE_POINT_OPTION if source == "option" else None
        histozoo.infer(directory / f"{model}.onnx", directory / file, directory / name, **options)


def read_cell_objects(result_directory):
    features = json.loads(gzip.decompress((result_directory / "objects.geojson.gz").read_bytes()))
    rings = [feature["geometry"]["coordinates"][0] for feature in features["features"]]
    return [{"kind": "cell", "ring": build_box_ring(0, 0, 5, 5), "nucleus": ring, "label": "dying"} for ring in rings]


def build_balanced_jobs(directory):
    jobs = {}
    region = [build_annotation(build_box_ring(*BALANCED_REGION))]
    for name, (model, file, source) in BALANCED_CASES.items():
        objects = read_cell_objects(directory / name / Path(file).stem) if model == "cells" else region
        jobs[name] = {
            "script": str(directory / model / "classify.groovy"),
            "images": [
                build_image_entry(directory / file, 0.5, objects, **(OPENSLIDE_READER if file.endswith(".svs") else {}))
            ],
            "whitePoint": WHITE_POINT_OPTION if source == "option" else None,
        }
    tile_job = jobs["calibrated-warm-photo.png-option"]
    damaged_job = tile_job | {"images": [build_image_entry(directory / "damaged.svs", 0.5, region, **OPENSLIDE_READER)]}
    return jobs | {
        "white-point-too-short": tile_job | {"whitePoint": [240, 235]},
        "white-point-zero": tile_job | {"whitePoint": [240, 235, 0]},
        "white-point-damaged": damaged_job | {"whitePoint": None},
        "white-point-damaged-option": damaged_job,
    }


def write_pixel_sensitive_model(directory):
    """Write a model whose probabilities change by far more than the tolerance if one pixel changes by one level."""
    weights = np.random.default_rng(0).normal(0, 1e-3, (3 * 64 * 64, 3))
    net = histozoo.graph.trace(lambda pixels: (pixels.flatten() - 150) @ (0.3 * weights), (3, 64, 64))
    (directory / "net.onnx").write_bytes(net.SerializeToString())
    histozoo.wrap(directory / "net.onnx", directory / "tiles.onnx", classes=SPECIAL_CLASS_NAMES, mpp=0.5, logits=True)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A directory of exported models, their slides, and the results of `infer` for those."""
    directory = tmp_path_factory.mktemp("qupath")
    write_pixel_sensitive_model(directory)
    save_slide(directory / "large.tif", np.pad(load_ihc_image(), ((0, 1540), (0, 720), (0, 0)), "wrap"), 0.5, "zlib")
    save_slide(directory / "small.tif", load_ihc_image()[:230, :300], 0.5, "zlib")
    for mpp in SLIDE_MPPS:
        slide = directory / ("large.tif" if mpp < 0.2 else "small.tif")
        histozoo.infer(directory / "tiles.onnx", slide, directory / str(mpp), mpp=mpp, mask="none")
    copy_with_edited_card(
        directory / "tiles.onnx", directory / "stored.onnx", lambda card: card["patch"].update(icc_profile="ignored")
    )
    write_edge_case_slides(directory)
    for name, (file, mpp, model, *_) in READER_CASES.items():
        histozoo.infer(directory / f"{model}.onnx", directory / file, directory / name, mpp=mpp, mask="none")

    pixels, cells = simulate_section(np.random.default_rng(0), 0.5)
    (directory / "annotated").mkdir()
    save_slide(directory / "annotated/a.tif", pixels, 0.5, "zlib")
    write_class_annotations(
        directory / "annotated/a.geojson", {name: shapely.MultiPoint(cells[name]) for name in ("healthy", "dying")}
    )
    histozoo.train(
        directory / "annotated", directory / "cells.onnx", method="gd-glcm", cells=True, stain="dab", diameter="12um"
    )
    copy_with_edited_card(
        directory / "cells.onnx",
        directory / "cells.onnx",
        lambda card: card.update(class_colours=[*CELL_COLOURS.values()]),
    )
    save_slide(directory / "cells.tif", simulate_section(np.random.default_rng(1), 0.5)[0][12:300, 12:500], 0.5, "zlib")
    for mpp in (0.5, 0.42):
        histozoo.infer(
            directory / "cells.onnx", directory / "cells.tif", directory / f"cells-{mpp}", mpp=mpp, mask="none"
        )

    regions = [histozoo.Drawn(shapely.box(*bounds), label) for label, bounds in BOUNDS_WITH_IGNORED_AREA.items()]
    roi = directory / "ignored.geojson"
    histozoo.write_annotations(roi, regions)
    for name, slide in [("tiles", "small.tif"), ("cells", "cells.tif")]:
        histozoo.infer(
            directory / f"{name}.onnx", directory / slide, directory / f"ignored-{name}", roi=roi, mask="none"
        )

    infer_balanced_cases(directory)
    for name in ("tiles", "stored", "calibrated", "cells"):
        histozoo.export(directory / f"{name}.onnx", directory / name, to="qupath")
    save_slide(directory / "ihc.tif", load_ihc_image(), 0.5, "zlib")
    histozoo.infer("gd-glcm.kather2016", directory / "ihc.tif", directory / "pretrained-result", mask="none")
    histozoo.export("gd-glcm.kather2016", directory / "pretrained", to="qupath")
    shutil.copytree(directory / "cells", directory / "Pr\u00e4parate")
    shutil.copytree(directory / "tiles", directory / "failing-self-test")
    Image.new("RGB", (64, 64)).save(directory / "failing-self-test/self_test.png")
    return directory


def build_jobs(workspace, project):
    tile_script = str(workspace / "tiles/classify.groovy")
    small_slide = workspace / "small.tif"
    jobs = build_balanced_jobs(workspace)
    for mpp in SLIDE_MPPS:
        slide = workspace / "large.tif" if mpp < 0.2 else small_slide
        jobs[f"tiles-{mpp}"] = {
            "script": tile_script,
            "images": [build_image_entry(slide, mpp, [build_annotation(build_box_ring(-9, -9, 3000, 3000))])],
        }
    for name, (file, mpp, model, reader_options, _) in READER_CASES.items():
        slide = build_image_entry(
            workspace / file, mpp, [build_annotation(build_box_ring(0, 0, 9000, 9000))], **reader_options
        )
        jobs[name] = {"script": str(workspace / model / "classify.groovy"), "images": [slide]}
    for mpp in (0.5, 0.42):
        cells = read_cell_objects(workspace / f"cells-{mpp}/cells")
        jobs[f"cells-{mpp}"] = {
            "script": str(workspace / "cells/classify.groovy"),
            "images": [build_image_entry(workspace / "cells.tif", mpp, cells)],
        }
    annotations_with_ignored_area = [
        build_annotation(build_box_ring(*bounds), label) for label, bounds in BOUNDS_WITH_IGNORED_AREA.items()
    ]
    old_tile = {"kind": "tile", "ring": build_box_ring(64, 64, 128, 128), "label": SPECIAL_CLASS_NAMES[0]}
    old_tile["measurements"] = {f"Probability: {name}": 0 for name in SPECIAL_CLASS_NAMES}
    user_tile = {"kind": "tile", "ring": build_box_ring(128, 64, 192, 128), "label": "mine"}
    ignored_tiles = {
        "script": tile_script,
        "images": [build_image_entry(small_slide, 0.5, [*annotations_with_ignored_area, old_tile, user_tile])],
    }
    jobs["ignored-tiles"] = ignored_tiles
    jobs["ignored-tiles-selected"] = ignored_tiles | {"selected": [0]}
    old_measurements = {f"Probability: {name}": 0 for name in CELL_COLOURS}
    old_cells = [cell | {"measurements": old_measurements} for cell in jobs["cells-0.5"]["images"][0]["objects"]]
    slide = build_image_entry(workspace / "cells.tif", 0.5, [*annotations_with_ignored_area, *old_cells])
    jobs["ignored-cells"] = jobs["cells-0.5"] | {"images": [slide], "selected": [0]}
    jobs["ood-cells"] = jobs["cells-0.5"] | {"images": [build_image_entry(workspace / "large.tif", 0.42, cells)]}
    user_objects = [
        build_annotation(build_box_ring(60, 0, 200, 130), "Tumor"),
        build_annotation(build_box_ring(0, 130, 300, 230)),
    ]
    user_objects += [{"kind": "tile", "ring": build_box_ring(64, 0, 128, 64), "label": "mine"}]
    regions = [
        build_annotation(build_box_ring(0, 0, 130, 230), "left"),
        build_annotation(build_box_ring(170, 0, 300, 230), "right"),
    ]
    special_name_slide = workspace / 'a, "b".tif'
    shutil.copy(small_slide, special_name_slide)
    (project / "canvas").mkdir()
    annotations = [
        build_annotation(build_box_ring(0, 0, 256, 64), "left"),
        build_annotation(build_box_ring(256, 0, 512, 128), "right"),
    ]
    shifted_annotations = [
        item | {"ring": np.add(item["ring"], vendor_writers.OFFSET).tolist()} for item in annotations
    ]
    uncropped_slide, other_reader_slide = (
        Path(shutil.copy(workspace / "leica.scn", workspace / name)) for name in ("b.scn", "c.scn")
    )
    stale_objects = [
        user_objects[0],
        user_objects[2]
        | {"measurements": {"Unfamiliar": 1} | {f"Probability: {name}": 0 for name in SPECIAL_CLASS_NAMES}},
    ]
    return jobs | {
        "pretrained": {
            "script": str(workspace / "pretrained/classify.groovy"),
            "images": [
                build_image_entry(workspace / "ihc.tif", 0.5, [build_annotation(build_box_ring(0, 0, 512, 512))])
            ],
        },
        "stale": {"script": tile_script, "images": [build_image_entry(small_slide, 0.5, stale_objects)]},
        "converted": jobs["profile-applied-wrapped"] | {"script": str(workspace / "stored/classify.groovy")},
        "umlaut": {
            "script": str(workspace / "Pr\u00e4parate/self_test.groovy"),
            "images": [build_image_entry(small_slide, 0.5, [])],
        },
        "export-canvas": {
            "script": str(workspace / "tiles/export_annotations.groovy"),
            "project": str(project / "canvas/project.qpproj"),
            "images": [
                build_image_entry(workspace / "leica.scn", 0.5, annotations, args=[]),
                build_image_entry(uncropped_slide, 0.5, shifted_annotations, args=["--no-crop"]),
                build_image_entry(other_reader_slide, 0.5, annotations),
            ],
        },
        "rerun": {
            "script": tile_script,
            "images": [build_image_entry(small_slide, 0.5, user_objects)],
            "selected": [0],
            "runs": 2,
        },
        "uncalibrated": {"script": tile_script, "images": [build_image_entry(small_slide, None, user_objects)]},
        "no-annotations": {"script": tile_script, "images": [build_image_entry(small_slide, 0.5, [])]},
        "self-test": {
            "script": str(workspace / "cells/self_test.groovy"),
            "images": [build_image_entry(small_slide, 0.5, [])],
        },
        "failing-self-test": {
            "script": str(workspace / "failing-self-test/classify.groovy"),
            "images": [build_image_entry(small_slide, 0.5, user_objects)],
        },
        "export": {
            "script": str(workspace / "tiles/export_annotations.groovy"),
            "project": str(project / "project.qpproj"),
            "images": [
                build_image_entry(special_name_slide, 0.25, regions),
                build_image_entry(workspace / "cells.tif", 0.5, regions, rotated=True),
            ],
        },
    }


@pytest.fixture(scope="module", params=DEPENDENCY_VERSIONS)
def results(request, workspace, tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    return run_jobs(request.param, build_jobs(workspace, project), project) | {"project": project}


def get_probabilities(objects, names):
    return np.array([[item["measurements"][f"Probability: {name}"] for name in names] for item in objects])


@pytest.mark.parametrize("mpp", SLIDE_MPPS)
def test_tile_coordinates_and_probabilities_match_infer(workspace, results, mpp):
    result = results[f"tiles-{mpp}"]
    rows = read_table(next((workspace / str(mpp)).glob("*/tiles.csv")))
    assert (result["error"], result["unfreed"], result["updates"]) == (None, 0, 1)
    tiles = [item for item in result["objects"] if item["kind"] == "tile"]
    assert [tile["ring"][0] for tile in tiles] == [[int(row["x"]), int(row["y"])] for row in rows]
    np.testing.assert_allclose(get_probabilities(tiles, SPECIAL_CLASS_NAMES), parse_probabilities(rows), atol=1e-5)
    assert [tile["label"] for tile in tiles] == [row["class"].replace("''", "'") for row in rows]


@pytest.mark.parametrize("name", READER_CASES)
def test_gaps_levels_and_profiles_match_infer(workspace, results, name):
    result = results[name]
    rows = read_table(next((workspace / name).glob("*/tiles.csv")))
    assert (result["error"], result["unfreed"]) == (None, 0)
    tiles = [item for item in result["objects"] if item["kind"] == "tile"]
    assert [tile["ring"][0] for tile in tiles] == [[int(row["x"]), int(row["y"])] for row in rows]
    max_difference = np.abs(get_probabilities(tiles, SPECIAL_CLASS_NAMES) - parse_probabilities(rows)).max()
    assert max_difference < READER_CASES[name][-1]
    assert ("colour profile that cannot be used" in result["printed"]) == (name == "profile-unusable")


@pytest.mark.parametrize("name", BALANCED_CASES)
def test_white_point_and_probabilities_match_infer(workspace, results, name):
    model, file, source = BALANCED_CASES[name]
    result = results[name]
    assert (result["error"], result["unfreed"]) == (None, 0)
    [summary] = read_table(workspace / name / "summary.csv")
    assert summary["white_point_source"] == source
    expected_white = ", ".join(str(float(level)) for level in summary["white_point"].split(","))
    assert result["printed"].count("White point") == 1
    assert f"White point: {expected_white} ({source})" in result["printed"]
    table_name, class_names = ("cells.csv", CELL_COLOURS) if model == "cells" else ("tiles.csv", SPECIAL_CLASS_NAMES)
    rows = read_table(workspace / name / Path(file).stem / table_name)
    objects = [item for item in result["objects"] if item["kind"] != "annotation"]
    assert len(objects) == len(rows) >= 4
    tolerance = 1e-4 if model == "cells" else EXACT_TOLERANCE
    np.testing.assert_allclose(get_probabilities(objects, class_names), parse_probabilities(rows), atol=tolerance)


def test_uncalibrated_model_has_no_white_point(workspace, results):
    assert json.loads((workspace / "tiles/model.json").read_text())["whitePoint"] is None
    assert "White point: none" in results["tiles-0.5"]["printed"]


@pytest.mark.parametrize(
    ("job", "message"),
    [("too-short", "from 1 to 255"), ("zero", "from 1 to 255"), ("damaged", "Set whitePoint")],
)
def test_white_point_error_names_variable(results, job, message):
    result = results[f"white-point-{job}"]
    assert message in result["error"]
    assert (len(result["objects"]), result["unfreed"]) == (1, 0)


def test_white_point_override_skips_unreadable_thumbnail(results):
    assert "Classified 8 tiles" in results["white-point-damaged-option"]["printed"]


def test_converted_colours_rejected_for_unconverted_model(results):
    assert "trained on stored colours" in results["converted"]["error"]
    assert (len(results["converted"]["objects"]), results["converted"]["unfreed"]) == (1, 0)


def test_non_ascii_model_directory(results):
    assert "has passed" in results["umlaut"]["printed"]


def test_class_names_are_not_executed(workspace, results):
    assert not any(
        name in script.read_text() for name in SPECIAL_CLASS_NAMES for script in (workspace / "tiles").glob("*.groovy")
    )
    assert not (results["project"] / "made").exists()
    colours = {item["label"]: item["colour"] & 0xFFFFFF for item in results["tiles-0.8"]["objects"] if item["label"]}
    expected = {
        name: int.from_bytes(bytes(rgb))
        for name, rgb in zip(SPECIAL_CLASS_NAMES, histozoo.generate_class_colours(3), strict=True)
    }
    assert colours.items() <= expected.items()


@pytest.mark.parametrize("mpp", [0.5, 0.42])
def test_cell_classes_match_infer(workspace, results, mpp):
    result = results[f"cells-{mpp}"]
    rows = read_table(workspace / f"cells-{mpp}/cells/cells.csv")
    assert (result["error"], result["unfreed"]) == (None, 0)
    assert len(rows) > 30
    assert [cell["label"] for cell in result["objects"]] == [row["class"] for row in rows]
    np.testing.assert_allclose(
        get_probabilities(result["objects"], ["dying", "healthy"]), parse_probabilities(rows), atol=1e-4
    )


@pytest.mark.parametrize("mpp", [0.5, 0.42])
def test_cell_ood_counts_match_infer(workspace, results, mpp):
    result = results[f"cells-{mpp}"]
    rows = read_table(workspace / f"cells-{mpp}/cells/cells.csv")
    flags = [row["unfamiliar"] == "True" for row in rows]
    assert [cell["measurements"]["Unfamiliar"] for cell in result["objects"]] == flags
    for name in CELL_COLOURS:
        class_flags = [flag for flag, row in zip(flags, rows, strict=True) if row["class"] == name]
        assert (
            f"  {name}: {len(class_flags)} ({sum(class_flags)} unfamiliar, {int(100 * np.mean(class_flags) + 0.5)}%)"
            in result["printed"]
        )
    assert ("Do not trust" in result["printed"]) == (np.mean(flags) > 0.5)


def test_tile_ood_flags_match_infer(workspace, results):
    result = results["pretrained"]
    rows = read_table(workspace / "pretrained-result/ihc/tiles.csv")
    flags = [row["unfamiliar"] == "True" for row in rows]
    assert any(flags)
    assert [tile["measurements"]["Unfamiliar"] for tile in result["objects"][1:]] == flags
    assert f"Classified {len(rows)} tiles ({sum(flags)} unfamiliar" in result["printed"]


def test_ood_cells_counted_with_warning(results):
    result = results["ood-cells"]
    assert {cell["label"] for cell in result["objects"]} <= CELL_COLOURS.keys()
    assert np.mean([cell["measurements"]["Unfamiliar"] for cell in result["objects"]]) > 0.5
    assert f"Classified {len(result['objects'])} cells" in result["printed"]
    assert "are unlike the training data. Do not trust their classes." in result["printed"]


def test_existing_class_takes_card_colour(results):
    actual = {cell["label"]: tuple((cell["colour"] & 0xFFFFFF).to_bytes(3)) for cell in results["cells-0.5"]["objects"]}
    assert actual == CELL_COLOURS


def test_model_without_ood_score_clears_flags(results):
    flags = [item["measurements"].get("Unfamiliar") for item in results["stale"]["objects"] if item["kind"] == "tile"]
    assert flags == [None, None, None, "NaN"]
    assert "Classified 4 tiles:" in results["stale"]["printed"]
    assert "unfamiliar" not in results["stale"]["printed"]


def test_rerun_reuses_tiles_and_keeps_user_objects(results):
    objects = results["rerun"]["objects"]
    script_tiles = [item for item in objects if item["measurements"]]
    assert [tile["ring"][0] for tile in script_tiles] == [[64, 0], [128, 0], [64, 64], [128, 64]]
    assert [item["label"] for item in objects if item not in script_tiles] == ["Tumor", None, "mine"]


@pytest.mark.parametrize("job", ["ignored-tiles", "ignored-tiles-selected"])
def test_ignored_area_tiles_match_infer(workspace, results, job):
    rows = read_table(workspace / "ignored-tiles/small/tiles.csv")
    assert results[job]["error"] is None
    user_tile, *actual = sorted(
        (item for item in results[job]["objects"] if item["kind"] == "tile"), key=lambda tile: tile["label"] != "mine"
    )
    assert user_tile["label"] == "mine"
    assert [tile["ring"][0] for tile in actual] == [[int(row["x"]), int(row["y"])] for row in rows]
    assert "Classified 5 tiles" in results[job]["printed"]


def test_ignored_area_cells_match_infer(workspace, results):
    result = results["ignored-cells"]
    rows = read_table(workspace / "ignored-cells/cells/cells.csv")
    assert result["error"] is None
    assert f"Classified {len(rows)} cells" in result["printed"]
    region = shapely.box(*BOUNDS_WITH_IGNORED_AREA["Tumor"])
    all_rows = read_table(workspace / "cells-0.5/cells/cells.csv")
    labels = [
        cell["label"]
        for cell, row in zip(result["objects"][2:], all_rows, strict=True)
        if region.contains(shapely.Point(float(row["x"]), float(row["y"])))
    ]
    assert None in labels
    assert sorted(filter(None, labels)) == sorted(row["class"] for row in rows)


@pytest.mark.parametrize(
    ("job", "cause"), [("uncalibrated", "Set the pixel size"), ("failing-self-test", "self-test has failed")]
)
def test_error_names_cause_and_changes_nothing(results, job, cause):
    assert cause in results[job]["error"]
    assert (len(results[job]["objects"]), results[job]["unfreed"]) == (3, 0)


def test_self_test_and_unannotated_image(results):
    assert "has passed" in results["self-test"]["printed"]
    assert results["no-annotations"]["error"] is None
    assert "Draw or select" in results["no-annotations"]["printed"]


def test_train_reads_exported_annotations(results, tmp_path):
    assert results["export"]["error"] is None
    assert "cells.tif was skipped" in results["export"]["printed"]
    table = results["project"] / "histozoo-training/slides.csv"
    card = histozoo.train(table, tmp_path / "m.onnx", method="gd-glcm", patch_size=16)
    # QuPath's 0.25 um/px counts, not the file's 0.5, so a patch covers 32 px.
    assert card.training["patches"] == {"left": 28, "right": 21}


def test_exported_annotations_align_with_and_without_crop(results, tmp_path):
    assert (results["export-canvas"]["error"], results["export-canvas"]["unfreed"]) == (None, 0)
    table = results["project"] / "canvas/histozoo-training/slides.csv"
    card = histozoo.train(table, tmp_path / "m.onnx", method="gd-glcm+lda", patch_size=32)
    assert card.training["patches"] == {"left": 3 * 16, "right": 3 * 32}
