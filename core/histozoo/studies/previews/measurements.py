"""Measuring the values that a `ThresholdPreview` holds, with the code of `detect` and `measure-stain`."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.ndimage import grey_closing

from histozoo.cells.compartments import list_signals, measure_compartments
from histozoo.inference.measure_stain import prepare_inference
from histozoo.model.stains import STAIN_CLASSES
from histozoo.options.commands import DetectOptions, MeasureStainOptions
from histozoo.results.scoring import CellScorer
from histozoo.slides.opening import open_calibrated_slide
from histozoo.studies.previews.base import PreviewRequest
from histozoo.studies.previews.engine import compute_preview_area, get_preview_engine
from histozoo.studies.previews.pixel_classifiers import create_label_image, sample_window_tissue, select_windows
from histozoo.studies.previews.thresholds import IntensityPreview, StainPreview
from histozoo.tasks.pixel.measurement import MeasurementGrid
from histozoo.zoo.loading import load

PREVIEW_SIZE_WINDOWS = 4


def measure_cell_intensities(request: PreviewRequest, options: DetectOptions) -> IntensityPreview:
    read_options = options.build_read_options().with_modality_detection()
    with open_calibrated_slide(request.image, request.mpp, read_options) as slide:
        scorer = CellScorer(slide, options)
        preview = get_preview_engine().detect_cells(slide, request.centre, options)
        cells = preview.predictions.outlines
        assert cells is not None
        values = scorer.get_intensities(measure_compartments(slide, cells, preview.diameter, scorer.expansion))
        intensities = {name: values[options.compartment, name] for name in list_signals(slide)}
        return IntensityPreview(**vars(preview), intensities=intensities, is_fluorescence=bool(slide.glow))


def measure_stain_values(request: PreviewRequest, options: MeasureStainOptions) -> StainPreview:
    with tempfile.TemporaryDirectory() as directory:
        model_path, infer_options = prepare_inference([request.image], Path(directory), options)
        model = load(model_path, device="cpu")
    card = model.card
    assert card.measured_stain
    assert card.pixel_layout
    read_options = infer_options.build_read_options().apply_patch_spec(card.patch).with_modality_detection()
    with open_calibrated_slide(request.image, request.mpp, read_options) as slide:
        tissue = get_preview_engine().find_tissue(slide, card.patch)
        grid = MeasurementGrid(
            slide, card.patch, card.patch.compute_field_size(slide.path, slide.mpp), card.pixel_layout
        )
        area = compute_preview_area(slide, request.centre, (grid.stride_y, grid.stride_x), PREVIEW_SIZE_WINDOWS)
        chunks = {}
        for row, column in select_windows(grid, area, tissue):
            request.monitor.check("Measuring")
            window_values = model.runner.run_patches(grid.extract_patch(row, column)[None])[1][0]
            if card.measured_stain.kind == "unstained":  # as in the model, which ignores narrow slits
                window_values = grey_closing(window_values, (1, 3, 3))
            values = np.where(
                sample_window_tissue(grid, tissue, row, column), grid.crop_output(window_values, row, column)[0], np.nan
            )
            padding = [(0, grid.block_size - length) for length in values.shape]
            chunks[row, column] = np.pad(values, padding, constant_values=np.nan)
        predictions = StainPreview.create_empty_predictions(STAIN_CLASSES[:1], has_cells=False)
        predictions = replace(predictions, label_image=create_label_image(grid, np.dtype(np.uint8), {}))
        stain = card.measured_stain.model_copy(update={"name": options.stain})  # the key of its stored threshold
        return StainPreview(predictions, area, stain=stain, values=chunks)
