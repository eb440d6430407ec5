"""Sample sheets with the column names, quoting and encodings that labs use."""

import pickle
from pathlib import Path

import histozoo
import numpy as np
import pytest
import shapely
import tifffile
from histozoo import Drawn, HistozooError
from histozoo.cli.demos.neurons import MPP, simulate_section
from histozoo.tables import table
from histozoo.tables.sample_sheet import SampleSheet

SLIDES = [Path(f"s{index}.jpg") for index in range(1, 7)]
ANIMALS = ["R1", "R1", "R2", "R2", "R3", "R3"]


def make_sheet_lines(header="slide,animal,treatment", first_treatment="saline", second_treatment="drug"):
    treatments = [first_treatment] * 2 + [second_treatment] * 4
    return [header, *(",".join(map(str, row)) for row in zip(SLIDES, ANIMALS, treatments, strict=True))]


def parse_sheet_lines(directory, rows, encoding="utf-8"):
    """Write `rows` as a sample sheet, and return the animal and the treatment that it assigns to each slide."""
    path = directory / "sheet.csv"
    path.write_text("\n".join(rows) + "\n", encoding)
    patients = SampleSheet(path).assign_all_images(SLIDES).patients
    treatments = SampleSheet(path).get_treatments()
    return [(patients[slide], treatments.get(patients[slide].casefold())) for slide in SLIDES]


def make_expected_assignments(first_treatment="saline", second_treatment="drug"):
    return list(zip(ANIMALS, [first_treatment] * 2 + [second_treatment] * 4, strict=True))


@pytest.mark.parametrize("column_name", ["Rat", "Animal No.", "Mouse #", "animal_number", "RatID", "Rat (ear tag)"])
def test_animal_column_name_variants(tmp_path, column_name):
    assert (
        parse_sheet_lines(tmp_path, make_sheet_lines(f"Slide,{column_name},Treatment")) == make_expected_assignments()
    )


@pytest.mark.parametrize(
    "column_name", ["Treatment (mg/kg)", "Dose [\u00b5g/kg]", "dose_mg_kg", "Group No.", "Group ID"]
)
def test_treatment_column_name_variants(tmp_path, column_name):
    assert parse_sheet_lines(
        tmp_path, make_sheet_lines(f"Slide,Rat,{column_name}", "0", "10")
    ) == make_expected_assignments("0", "10")


@pytest.mark.parametrize("column_name", ["Slide No.", "Slide #", "Slide file"])
def test_slide_column_name_variants(tmp_path, column_name):
    assert parse_sheet_lines(tmp_path, make_sheet_lines(f"{column_name},Rat,Treatment")) == make_expected_assignments()


@pytest.mark.parametrize("column_name", ["mpp", "MPP (\u00b5m/px)", "Pixel size [\u00b5m/pixel]", "Resolution (um/px)"])
def test_mpp_column_name_variants(tmp_path, column_name):
    path = tmp_path / "sheet.csv"
    path.write_text(f"slide,animal,{column_name}\ns1.jpg,R1,0.25\n", "utf-8")
    assert SampleSheet(path).assign_all_images(SLIDES[:1]).mpps == {SLIDES[0]: 0.25}


def test_null_genotype_is_not_missing_value(tmp_path):
    assert parse_sheet_lines(
        tmp_path, make_sheet_lines("Slide,Animal,Genotype", "wt", "null")
    ) == make_expected_assignments("wt", "null")


def test_rows_without_animal_have_no_treatment(tmp_path):
    assert (
        parse_sheet_lines(tmp_path, [*make_sheet_lines(), "Total,,2", "spare.jpg,,drug"]) == make_expected_assignments()
    )


@pytest.mark.parametrize("quote_line_indices", [[3], [3, 4], [3, 6], [6]])
@pytest.mark.parametrize("separator", [",", ";"])
def test_unclosed_quote_error_names_line(tmp_path, quote_line_indices, separator):
    rows = [
        row + (',"torn' if index in quote_line_indices else ",note") for index, row in enumerate(make_sheet_lines())
    ]
    with pytest.raises(HistozooError, match=f"line {quote_line_indices[0] + 1} has a quote"):
        parse_sheet_lines(tmp_path, [row.replace(",", separator) for row in rows])


def test_notes_with_line_breaks_and_inch_signs(tmp_path):
    notes = ["note", '"torn,\nand folded"', '3" slide', '"said ""faint"""', "", "", ""]
    assert (
        parse_sheet_lines(tmp_path, map(",".join, zip(make_sheet_lines(), notes, strict=True)))
        == make_expected_assignments()
    )


@pytest.mark.parametrize(
    ("encoding", "first_treatment", "second_treatment"),
    [
        ("cp1252", "saline", "10 \u00b5g"),
        ("cp1252", "contr\u00f4le", "l\u00e9sion"),
        ("cp1250", "łagodny", "złośliwy"),
        ("cp1251", "физиологический раствор", "препарат"),
        ("cp932", "生理食塩水を投与した群", "薬を投与した群"),
        ("cp949", "생리식염수 투여군", "약물 투여군"),
        ("utf-16", "na\u00efve", "10 \u00b5g"),
    ],
)
def test_sample_sheet_encodings(tmp_path, encoding, first_treatment, second_treatment):
    assert parse_sheet_lines(
        tmp_path, make_sheet_lines(first_treatment=first_treatment, second_treatment=second_treatment), encoding
    ) == make_expected_assignments(first_treatment, second_treatment)


def test_infer_parses_sheet_once(tmp_path, monkeypatch):
    """A cell model uses the sample sheet most often: for pixel sizes, animals, treatments and the plot."""
    pixels, cells = simulate_section(np.random.default_rng(0), 0.4)
    slides = [tmp_path / "s1.tif", tmp_path / "s2.tif"]
    tifffile.imwrite(slides[0], pixels)
    tifffile.imwrite(slides[1], pixels[::-1])
    annotations = [Drawn(shapely.Point(xy), name) for name in ("healthy", "dying") for xy in cells[name][:12]]
    model = tmp_path / "cells.onnx"
    histozoo.train({slides[0]: annotations}, model, method="haralick+lda", cells=True, mpp=MPP, folds=0)
    sheet_path = tmp_path / "sheet.csv"
    sheet_path.write_text(f"slide,animal,treatment,mpp\ns1,R1,saline,{MPP}\ns2,R2,drug,{MPP}\n")
    parsed_paths = []
    original_parse = table.iter_raw_tables

    def record_parse(path):
        parsed_paths.append(path)
        return original_parse(path)

    monkeypatch.setattr(table, "iter_raw_tables", record_parse)
    histozoo.infer(model, slides, tmp_path / "out", samples=sheet_path)
    assert (tmp_path / "out/treatments.png").exists()
    assert parsed_paths == [sheet_path]


def test_pickled_sheet_needs_no_file(tmp_path):
    path = tmp_path / "sheet.csv"
    path.write_text("\n".join(make_sheet_lines()))
    sample_sheet = SampleSheet(path)
    assignments = sample_sheet.assign_all_images(SLIDES)
    path.unlink()
    assert pickle.loads(pickle.dumps(sample_sheet)).assign_all_images(SLIDES) == assignments


def test_nul_padding_error_names_line(tmp_path):
    with pytest.raises(HistozooError, match="line 8"):
        parse_sheet_lines(tmp_path, [*make_sheet_lines(), "," + "\0" * 300])


def test_nul_bytes_in_unused_column(tmp_path):
    notes = ["note", "\0" * 300, "", "", "", "", ""]
    rows = map(",".join, zip(make_sheet_lines(), notes, strict=True))
    assert parse_sheet_lines(tmp_path, rows) == make_expected_assignments()
