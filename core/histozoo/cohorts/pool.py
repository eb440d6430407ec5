"""`pool`: one class for each patient, averaged over the predictions of several models."""

from collections import Counter
from pathlib import Path

import numpy as np

from histozoo.options.declaration import Options, with_options
from histozoo.results.patients import COUNT_COLUMNS, PATIENT_COLUMNS, PatientClasses, pool_with_counts
from histozoo.tables.in_memory import TableInputs, to_table_paths
from histozoo.tables.table import read_table
from histozoo.utils.errors import HistozooError, format_bullets
from histozoo.utils.files import StrPath, check_extension, check_output_file


@with_options(Options)
def pool(tables: TableInputs, output: StrPath | None = None, *, options: Options) -> PatientClasses:
    """Average the patient tables of several models, such as one for each magnification, with equal weights.

    Parameters
    ----------
    tables : list of paths or DataFrames
        The tables that `predict` and `infer` wrote with `samples`.
    output : path
        The CSV table to write, if any.

    Returns
    -------
    PatientClasses
        Each patient's pooled probabilities.

    Examples
    --------
    >>> import pandas as pd
    >>> low = pd.DataFrame({"patient": ["p1"], "images": 2, "class": "a", "prob_a": 0.6, "prob_b": 0.4})
    >>> high = low.assign(prob_a=0.2, prob_b=0.8)
    >>> histozoo.pool([low, high]).to_frame()["class"].tolist()
    ['b']
    """
    paths = to_table_paths(tables)
    if output is not None:
        check_extension(Path(output), ".csv")
        check_output_file(Path(output), paths)
    patient_tables = [read_table(path, [{name: name for name in PATIENT_COLUMNS}]) for path in paths]
    probability_columns = [name for name in patient_tables[0].header if name.startswith("prob_")]
    patients = []
    counts = []
    probabilities = []
    for table in patient_tables:
        table_columns = {name for name in table.header if name.startswith("prob_")}
        if not probability_columns or table_columns != set(probability_columns):
            raise HistozooError(f"{table.path} needs the same prob_ columns as every other table.")
        for line, row in table.rows.items():
            values = dict(zip(table.header, row, strict=True))
            try:
                probabilities.append([float(values[name].replace(",", ".") or "nan") for name in probability_columns])
                counts.append([int(values.get(name, 0)) for name in COUNT_COLUMNS])
                patients.append(values["patient"])
            except (ValueError, KeyError) as error:
                raise HistozooError(
                    f"{table.path}, line {line} has an invalid or missing value ({error}). Use the table as histozoo "
                    "wrote it."
                ) from None
    mismatched_patients = sorted(name for name, count in Counter(patients).items() if count != len(patient_tables))
    if mismatched_patients:
        raise HistozooError(
            "Each table must have one row for each patient, but these patients are missing or repeated in a table:"
            f"{format_bullets(mismatched_patients, 5)}"
        )
    class_names = [name.removeprefix("prob_") for name in probability_columns]
    patient_classes = pool_with_counts(patients, class_names, np.array(probabilities), np.array(counts))
    if output is not None:
        patient_classes.write(Path(output))
    return patient_classes
