"""Label tables and sample sheets in the encodings and layouts that users save."""

import codecs

import openpyxl
import pytest
from helpers.data import get_data_path, load_patches, read_dataset
from helpers.patches import load_ihc_image
from histozoo import DataOptions, HistozooError
from histozoo.tables.sample_sheet import SampleSheet
from PIL import Image

VALID_TABLE = "image,label,patient,mpp\na,tumour,1,0.5\nb,Nécrose,1,0.25\nc.1,tumour,2,\n"
EXPECTED_ROWS = [("a.png", "tumour", "1", 0.5), ("b.JPG", "Nécrose", "1", 0.25), ("c.1.ome.tif", "tumour", "2", None)]


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "photos").mkdir()
    for name, *_ in EXPECTED_ROWS:
        Image.new("RGB", (8, 8)).save(tmp_path / "photos" / name)
    return tmp_path


def read_sample_rows(path, **options):
    samples = read_dataset(path, DataOptions(**options)).samples
    return [(sample.path.name, sample.label, sample.group, sample.mpp) for sample in samples]


def read_rows_from_text(directory, text, **options):
    (directory / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_sample_rows(directory / "labels.csv", **options)


def test_glas_grade_table():
    samples = read_sample_rows(get_data_path("glas/Grade.csv"), group="patient ID")
    assert (len(samples), len({group for _, _, group, _ in samples})) == (165, 16)
    assert ("testA_12.jpg", "malignant", "11", None) in samples
    assert {label for _, label, _, _ in samples} == {"benign", "malignant"}


@pytest.mark.parametrize(
    "text",
    [
        VALID_TABLE,
        VALID_TABLE.replace(",", "\t").encode("utf-16"),
        codecs.BOM_UTF8 + VALID_TABLE.replace("\n", "\r\n").encode(),
        VALID_TABLE.replace("\n", "\r").encode("cp1252"),
        "sep=;\n" + VALID_TABLE.replace(",", ";").replace("0.", "0,"),
        "Colon study, 2026\n\n" + VALID_TABLE.replace("\n", "\n,,,\n"),
        VALID_TABLE.replace(",", " , ").replace("image , label , patient , mpp", "File Name,CLASS,Animal_ID,µm/px"),
        "mpp,label,patient,image\n,tumour,2,C.1.OME.TIF\n0.25,Nécrose,1,photos\\b.jpg\n0.5,tumour,1,photos/a.png\n",
        VALID_TABLE + VALID_TABLE,
        VALID_TABLE.replace("tumour,1,", "tumour,1.0,"),
    ],
)
def test_table_encodings_and_dialects(directory, text):
    assert read_rows_from_text(directory, text) == EXPECTED_ROWS


def test_workbook_with_notes_and_numeric_values(directory):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this study"])
    worksheet = workbook.create_sheet()
    for row in [["Title"], [], ["image", "label", "patient", "mpp"], *EXPECTED_ROWS]:
        worksheet.append([float(value) if value in ("1", "2") else value for value in row])
    workbook.save(directory / "labels.xlsx")
    assert read_sample_rows(directory / "labels.xlsx") == EXPECTED_ROWS


def test_labels_are_case_insensitive(directory):
    assert (
        len({label for _, label, _, _ in read_rows_from_text(directory, VALID_TABLE.replace("1,tumour", "1,TUMOUR"))})
        == 2
    )


def test_custom_column_names(directory):
    text = VALID_TABLE.replace("image,label,patient", "Bild,Befund,Tier")
    assert (
        read_rows_from_text(directory, text, image_column="bild", label_column="Befund", group="Tier") == EXPECTED_ROWS
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_TABLE.replace("label", "verdict"), "needs the columns 'image' and 'label', and has: image, verdict"),
        (VALID_TABLE.replace("b,", "x,"), "line 3: 'x' was not found"),
        (VALID_TABLE.replace("Nécrose", ""), "line 3 .* no value in the column 'label'"),
        (VALID_TABLE.replace(",2,", ",NA,"), "line 4 .* no value in the column 'patient'"),
        (VALID_TABLE.replace("0.25", "250"), "line 3: '250' is not a valid pixel size"),
        (VALID_TABLE.replace("0.25", "0,25"), "line 3 has more values"),
        (VALID_TABLE.replace("mpp", "Label"), "two columns called"),
        ("image,label\n", "no rows"),
        ("", "needs the columns"),
    ],
)
def test_invalid_table_error_gives_line(directory, text, message):
    with pytest.raises(HistozooError, match=message):
        read_rows_from_text(directory, text)


def test_ambiguous_image_name_rejected(directory):
    Image.new("RGB", (8, 8)).save(directory / "photos/a.jpg")
    with pytest.raises(HistozooError, match=r"'a' matches .*a\.jpg and .*a\.png"):
        read_rows_from_text(directory, VALID_TABLE)


def test_patient_labels_joined_with_sample_sheet(directory):
    (directory / "slides.csv").write_text("slide;animal\nA.png;M1\nb;m1\nc.1;m2\n")
    actual = read_rows_from_text(directory, "animal,grade\nm1,low\nm2,high\n", samples=directory / "slides.csv")
    assert [row[:3] for row in actual] == [
        ("a.png", "low", "M1"),
        ("b.JPG", "low", "M1"),
        ("c.1.ome.tif", "high", "m2"),
    ]
    with pytest.raises(HistozooError, match="--samples"):
        read_rows_from_text(directory, "animal,grade\nm1,low\n")


def test_group_pattern_with_unnamed_index_column(directory):
    """A pattern of only punctuation must not match the index column's empty name."""
    actual = read_rows_from_text(directory, ",image,label\n0,a,x\n1,b,y\n2,c.1,x\n", group=r"(\.)")
    assert {group for _, _, group, _ in actual} == {"."}


def test_missing_image_not_matched_in_other_directory(directory):
    (directory / "other").mkdir()
    Image.new("RGB", (8, 8)).save(directory / "other/z.png")
    with pytest.raises(HistozooError, match="'other/a' was not found"):
        read_rows_from_text(directory, VALID_TABLE.replace("\na,", "\nother/a,"))
    assert read_rows_from_text(directory, VALID_TABLE.replace("\na,", "\nD:\\scans\\a.png,")) == EXPECTED_ROWS


def test_workbook_with_two_tables_rejected(directory):
    workbook = openpyxl.Workbook()
    for worksheet, row in zip((workbook.active, workbook.create_sheet()), EXPECTED_ROWS, strict=False):
        worksheet.append(["image", "label"])
        worksheet.append(row[:2])
    workbook.save(directory / "labels.xlsx")
    with pytest.raises(HistozooError, match="several sheets"):
        read_sample_rows(directory / "labels.xlsx")


def test_sample_sheet_unicode_normalisation(tmp_path):
    images = [tmp_path / "Jose\u0301/a\u0308.svs", tmp_path / "b.svs"]
    sample_sheet = tmp_path / "s.csv"
    sample_sheet.write_text("slide,animal\nJos\u00e9/\u00e4,R\u00e4t\nb,Ra\u0308t\n", "utf-8")
    assert SampleSheet(sample_sheet).assign_all_images(images).patients == dict.fromkeys(images, "R\u00e4t")


def test_patient_directory_unicode_normalisation(tmp_path):
    for index, name in enumerate(["a/Jos\u00e9", "b/Jose\u0301", "a/Ann", "b/Ann"]):
        (tmp_path / name).mkdir(parents=True)
        Image.fromarray(load_ihc_image()[40 * index :][:32, :32]).save(tmp_path / name / "tile.png")
    assert load_patches(tmp_path).group_names == ["ann", "jos\u00e9"]
