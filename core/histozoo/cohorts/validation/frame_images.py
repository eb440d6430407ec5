"""The image of a counting frame, with its lines or test points, and nothing that identifies the slide."""

import math
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageDraw

from histozoo.annotations.regions import rasterize_region
from histozoo.cohorts.validation.record import Frame
from histozoo.results.summary import SlideSummary
from histozoo.slides.calibration.image import CalibratedSlide
from histozoo.slides.fingerprint import compute_fingerprint
from histozoo.slides.opening import open_calibrated_slide
from histozoo.slides.read_options import ReadOptions
from histozoo.slides.slide import Slide
from histozoo.utils.errors import HistozooError

EXCLUSION_COLOUR = (230, 0, 40)
INCLUSION_COLOUR = (0, 200, 60)
POINT_COLOUR = (255, 235, 0)
OUTSIDE_COLOUR = (128, 128, 128)
DASH_LENGTH = 6
PIXELS_PER_LINE_WIDTH = 400


def open_analysed_slide(summary: SlideSummary) -> CalibratedSlide:
    """Open the slide of a result with the same plane and channels. Raise an error if it has changed since."""
    assert summary.run
    settings = summary.run.settings
    calibration = summary.calibration
    options = ReadOptions.parse(
        calibration.channels if calibration else None,
        str(settings["plane"]) if "plane" in settings else None,
        int(str(settings["bits"])) if "bits" in settings else None,
        calibration.modality if calibration else None,
    )
    slide = open_calibrated_slide(summary.slide, summary.mpp, options)
    if compute_fingerprint(slide) != summary.run.slide_fingerprint:
        slide.close()
        raise HistozooError(f"{summary.slide} has changed since its result was made. Run it again with --overwrite.")
    return slide


def write_frame_image(path: Path, slide: Slide, frame: Frame, is_point_counting: bool) -> None:
    image = _read_context(slide.glow.display_view if slide.glow else slide, frame)
    if frame.counted_area:
        area = shapely.transform(shapely.from_wkt(frame.counted_area), frame.to_image)
        is_counted = Image.fromarray(rasterize_region(area, (image.height, image.width), 1))
        image = Image.composite(
            image, Image.blend(image, Image.new("RGB", image.size, OUTSIDE_COLOUR), 0.7), is_counted
        )
    line_width = math.ceil(max(image.size) / PIXELS_PER_LINE_WIDTH)
    if is_point_counting:
        _draw_points(image, frame, line_width)
    else:
        _draw_lines(image, frame, line_width, slide.size[0])
    image.save(path, "PNG", compress_level=1)


def _read_context(slide: Slide, frame: Frame) -> Image.Image:
    """Return the frame with its margin, which is grey where it is outside the slide."""
    size = [math.ceil((length + 2 * frame.margin) / frame.downsample) for length in (frame.width, frame.height)]
    level = slide.coarsest_level(frame.downsample)
    box = frame.to_slide(np.array([[0.0, 0.0], size])) / slide.downsample(level)[::-1]
    left, top = np.floor(box[0]).astype(int).tolist()
    right, bottom = np.ceil(box[1]).astype(int).tolist()
    y = max(top, 0)
    x = max(left, 0)
    canvas = Image.new("RGB", (right - left, bottom - top), OUTSIDE_COLOUR)
    canvas.paste(Image.fromarray(level.read(y, x, bottom - y, right - x)), (x - left, y - top))
    return canvas.resize((size[0], size[1]), Image.Resampling.BOX, tuple((box - [left, top]).ravel().tolist()))


def _draw_lines(image: Image.Image, frame: Frame, line_width: int, slide_height: int) -> None:
    """Draw the unbiased counting frame of Gundersen (J. Microsc. 111:219, 1977).

    The slide's own edge is never an exclusion line, because no other frame would count the cells that it cuts.
    """
    corners = np.array([[frame.x, frame.y], [frame.x + frame.width, frame.y + frame.height]], float)
    left, top, right, bottom = frame.to_image(corners).ravel().tolist()
    exclusion_lines: list[tuple[float, float, float, float]] = []
    inclusion_lines = [(left, top, right, top), (right, top, right, bottom)]
    if frame.x:
        exclusion_lines.append((left, 0, left, bottom))
    else:
        inclusion_lines.append((left, top, left, bottom))
    if frame.y + frame.height < slide_height:
        exclusion_lines += [(left, bottom, right, bottom), (right, bottom, right, image.height)]
    else:
        inclusion_lines.append((left, bottom, right, bottom))
    draw = ImageDraw.Draw(image)
    for line in inclusion_lines:
        dash_count = max(round(math.dist(line[:2], line[2:]) / (2 * DASH_LENGTH * line_width)), 1)
        for dash in np.linspace(line[:2], line[2:], 2 * dash_count).reshape(-1, 4).tolist():
            draw.line(dash, INCLUSION_COLOUR, line_width)
    for line in exclusion_lines:
        draw.line(line, EXCLUSION_COLOUR, line_width)


def _draw_points(image: Image.Image, frame: Frame, line_width: int) -> None:
    """Draw a cross at each test point, with a gap through which the point itself is visible."""
    draw = ImageDraw.Draw(image)
    for x, y in np.floor(frame.to_image(frame.detection_array[:, :2])).tolist():
        for dx, dy in line_width * np.array([(1, 0), (-1, 0), (0, 1), (0, -1)]):
            arm = x + 3 * dx, y + 3 * dy, x + 7 * dx, y + 7 * dy
            draw.line(arm, "black", line_width + 2)
            draw.line(arm, POINT_COLOUR, line_width)
