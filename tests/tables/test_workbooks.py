"""Merged cells and zero-padded numbers in tables that name images."""

import zipfile
from pathlib import Path

import openpyxl
import pytest
from helpers.data import get_data_path
from histozoo import HistozooError
from histozoo.tables.sample_sheet import SampleSheet
from histozoo.tables.table import read_table

NAMESPACE = "urn:oasis:names:tc:opendocument:xmlns"


def read_rows(path):
    return list(read_table(path, [{"image": None, "patient": None}]).rows.values())


def write_xlsx(path, rows, merged_ranges=(), number_format="General"):
    workbook = openpyxl.Workbook()
    workbook.active["A2"] = 5
    workbook.active["A2"].number_format = "00000"
    worksheet = workbook.create_sheet("slides")
    for row in rows:
        worksheet.append(row)
    for cell in worksheet["A"]:
        cell.number_format = number_format
    for merged_range in merged_ranges:
        worksheet.merge_cells(merged_range)
    workbook.save(path)
    return path


def write_ods(path, rows):
    body = "".join(f"<table:table-row>{''.join(row)}</table:table-row>" for row in rows)
    namespaces = " ".join(f'xmlns:{name}="{NAMESPACE}:{name}:1.0"' for name in ("office", "table", "text"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", f'<manifest:manifest xmlns:manifest="{NAMESPACE}:manifest:1.0"/>')
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="a">'
            f"{body}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return path


def format_ods_cell(text, value=None, row_span=1):
    value_type = '"string"' if value is None else f'"float" office:value="{value}"'
    attributes = f'office:value-type={value_type} table:number-rows-spanned="{row_span}"'
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


@pytest.mark.parametrize("name", ["merged.xlsx", "zeros.xlsx"])
def test_formatted_workbook_matches_unformatted(name):
    directory = get_data_path("misread/sheet")
    images = sorted((directory / "images").iterdir())
    patients = SampleSheet(directory / name).assign_all_images(images).patients
    assert list(patients.values()) == [f"M{1 + index // 2}" for index in range(12)]
    assert SampleSheet(directory / name).get_treatments() == SampleSheet(directory / "plain.xlsx").get_treatments()


def test_merged_titles_and_headers_add_no_rows(tmp_path):
    rows = [["Study 4"], ["slide", "mouse", "note"], [], ["a", "M1", "torn"], ["b"], [], ["c"], ["d", "M2"]]
    path = write_xlsx(tmp_path / "a.xlsx", rows, ["A1:C1", "A2:A3", "B2:B3", "C2:C3", "B4:B6", "B8:B40"])
    assert read_rows(path) == [["a", "M1", "torn"], ["b", "M1", ""], ["c", "", ""], ["d", "M2", ""]]


@pytest.mark.parametrize(
    ("number_format", "expected"),
    [("000", "007"), ('"S"00', "S07"), (r"\S\-000;@", "S-007"), ('0" mg"', "7"), ("0.00", "7"), ("#,##0", "7")],
)
def test_padded_number_read_as_displayed(tmp_path, number_format, expected):
    path = write_xlsx(tmp_path / "a.xlsx", [["slide", "mouse"], [7, 3], [1.5, 3]], number_format=number_format)
    assert read_rows(path) == [[expected, "3"], ["1.5", "3"]]


def test_opendocument_merged_cells_and_padded_numbers(tmp_path):
    rows = [
        [format_ods_cell("slide"), format_ods_cell("mouse"), format_ods_cell("mpp")],
        [format_ods_cell("001", 1), format_ods_cell("M1", row_span=2), format_ods_cell("0,05", 0.05)],
        [format_ods_cell("002", 2), "<table:covered-table-cell/>", format_ods_cell("1.00", 1)],
    ]
    assert read_rows(write_ods(tmp_path / "a.ods", rows)) == [["001", "M1", "0.05"], ["002", "M1", "1"]]


def test_number_matches_name_despite_leading_zeros(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("slide,mouse\n1,M1\n002,M2\n3,M3\n03,M4\n")
    images = [Path(name) for name in ("001.jpg", "2.jpg", "3.jpg", "03.jpg")]
    expected = dict(zip(images, ["M1", "M2", "M3", "M4"], strict=True))
    assert SampleSheet(path).assign_all_images(images).patients == expected
    with pytest.raises(HistozooError, match=r"number 1 .* both 001\.jpg and 01\.jpg"):
        SampleSheet(path).assign_all_images([*images, Path("01.jpg")])
