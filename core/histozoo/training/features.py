"""The `features` command: write an extractor's named features as a table, for analysis in other software."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from histozoo.contract.components import describe_component
from histozoo.contract.fitting import IntArray
from histozoo.extraction.stored_features import compute_or_load_features
from histozoo.extraction.tabular import create_tabular_extractor, flatten_feature_names
from histozoo.options.commands import FeaturesOptions
from histozoo.options.declaration import with_options
from histozoo.results.feature_writers.base import Block, FeatureHeader
from histozoo.results.feature_writers.registry import ANNDATA, CSV, PARQUET
from histozoo.tables.in_memory import DataInput, to_data_path
from histozoo.tasks.selection import choose_task
from histozoo.utils.files import StrPath, check_extension, check_output_file, write_atomically
from histozoo.utils.memory_paths import format_path
from histozoo.utils.provenance import get_histozoo_version

FORMATS_BY_SUFFIX = {file_format.suffix: file_format for file_format in (CSV, PARQUET, ANNDATA)}
METADATA_COLUMNS = {"path": str, "label": str, "group": str, "x": int, "y": int, "width": int, "height": int}
ROWS_PER_READ = 256


@with_options(FeaturesOptions)
def features(data: DataInput, output: StrPath, options: FeaturesOptions) -> list[str]:
    """Write a table of each patch's named features, for statistical analysis in other software.

    Parameters
    ----------
    data : path, DataFrame or array
        As for `train`, or unlabelled images. With `cells`, each cell detected in those images gets a row.
    output : path
        The table to write: .csv, .parquet, or .h5ad for AnnData.

    Returns
    -------
    list of str
        The names of the features.

    Examples
    --------
    >>> names = histozoo.features("tiles", "features.csv", extractor="haralick")
    >>> len(names) > 10
    True
    """
    options = replace(options, max_patches=options.max_patches or sys.maxsize)
    task = choose_task(cells=options.cells, pixels=options.pixels)
    check_extension(Path(output), *FORMATS_BY_SUFFIX)
    file_format = FORMATS_BY_SUFFIX.get(Path(output).suffix.lower(), CSV).check_installed()
    extractor = create_tabular_extractor(options.extractor, options.settings)
    data_path = to_data_path(data)
    dataset = task.read_dataset(data_path, options, for_training=False)
    sample_sheet_path = options.samples.path if options.samples else data_path
    check_output_file(Path(output), [data_path, sample_sheet_path, *(sample.path for sample in dataset.samples)])
    patches = task.extract_patches(dataset, options, for_training=False)
    patch_features = compute_or_load_features(extractor, patches, options.monitor)
    feature_names = flatten_feature_names(patch_features.names, patch_features.shape)
    rows = np.arange(len(patches.labels))

    def build_block(block_rows: IntArray) -> Block:
        samples = [dataset.samples[image] for image in patches.images[block_rows]]
        boxes = patches.boxes[block_rows]
        metadata_values = [
            [format_path(sample.path) for sample in samples],
            [patches.class_names[label] for label in patches.labels[block_rows]],
            [sample.group for sample in samples],
            *boxes.T.tolist(),
        ]
        # x and y are the centre for a cell in a larger image, and the top left corner for a tile or a cropped cell.
        is_centre = boxes[:, :2].any(axis=1, keepdims=True) & options.cells
        centres = boxes[:, :2] + np.where(is_centre, 0, boxes[:, 2:] / 2)
        values = patch_features.read(block_rows).reshape(len(block_rows), len(feature_names))
        return Block(dict(zip(METADATA_COLUMNS, metadata_values, strict=True)), centres, values)

    provenance = {
        "settings": {"extractor": describe_component(extractor)},
        "patch": patches.spec.model_dump(mode="json"),
    }
    header = FeatureHeader(
        len(rows),
        METADATA_COLUMNS,
        feature_names,
        json.dumps(provenance | {"histozoo_version": get_histozoo_version()}),
    )
    with write_atomically(Path(output)) as temporary_path:
        file_format.write(temporary_path, header, map(build_block, np.split(rows, rows[ROWS_PER_READ::ROWS_PER_READ])))
    return feature_names
