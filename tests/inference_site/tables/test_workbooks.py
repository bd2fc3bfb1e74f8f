"""A workbook's cells reach the prompt as people read them, and all that it had is still there afterwards."""

import io
import json
from datetime import date, datetime
from zipfile import ZIP_DEFLATED, ZipFile

import openpyxl
import pytest
from openpyxl.styles import Font

from inference_site.tables import merges, workbook
from inference_site.tables.values import TableError
from tests.tables import TICKETS, as_workbook, saved, through, workbook_rows

SHEET = "xl/worksheets/sheet1.xml"
SPACE = b"http://schemas.openxmlformats.org/spreadsheetml/2006/main"


def parts(content):
    with ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edited(content, name, change):
    with ZipFile(output := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for part, old in parts(content).items():
            archive.writestr(part, change(old) if part == name else old)
    return output.getvalue()


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    book.active.append(["A cover"])
    book.active.append(["Exported", "today"])
    sheet = book.create_sheet("Data")
    for row in (
        ["Tickets"],
        [],
        ["Code", "When", "Share", "Text", "Twice"],
        [7, date(2024, 2, 1), 0.15, "=not a formula", "=A4*2"],
        [],
        ["007", datetime(2024, 2, 1, 9, 30), True, "a_x000D_\nb"],
    ):
        sheet.append(row)
    sheet.merge_cells("A1:C1")
    sheet["A4"].number_format, sheet["C4"].number_format, sheet["D4"].data_type = "000", "0%", "s"
    sheet["E3"].font = sheet["G4"].font = sheet["K4"].font = Font(bold=True)
    sheet.column_dimensions["D"].width = 60
    return saved(book)


def test_values_formats_formulas_and_other_sheets_stay_and_answers_are_typed(book):
    answer = json.dumps({"Why": "=SUM(A1)\x01", "N": 3, "Ok": False})
    asked, output = through(book, "{code} {When} {Share} {Text}", lambda _: answer, outputs="Why\nN: int\nOk: yes/no")
    assert [text.partition("\n\n")[0] for text in asked] == [
        "007 2024-02-01 15% =not a formula",
        "007 2024-02-01 09:30:00 TRUE a\nb",
    ]
    assert {name for name, old in parts(book).items() if parts(output)[name] != old} == {"xl/worksheets/sheet2.xml"}
    before, after = (openpyxl.load_workbook(io.BytesIO(content))["Data"] for content in (book, output))
    for old in (cell for row in before["A1:E6"] for cell in row):
        new = after[old.coordinate]
        assert (new.value, new.data_type, new.number_format) == (old.value, old.data_type, old.number_format)
    assert [cell.value for cell in after[3][5:9]] == ["Why", "N", "Ok", "Error"] and after["F3"].font.bold
    for row in (4, 6):
        assert [(c.value, c.data_type) for c in after[row][5:8]] == [("=SUM(A1)_x0001_", "s"), (3, "n"), (False, "b")]
    assert after.column_dimensions["D"].width == 60 and after.merged_cells == before.merged_cells


def test_a_merged_cell_counts_for_each_of_its_rows_and_hides_no_answer(monkeypatch):
    monkeypatch.setattr(merges, "READ_BYTES", 7)
    sheet = (book := openpyxl.Workbook()).active
    for row in (["A title"], ["Team", "Text"], ["x", "a"], [], [None, "b"], [None, "c"]):
        sheet.append(row)
    for cells in ("A1:H1", "A3:A5", "B3:C3"):
        sheet.merge_cells(cells)
    asked, output = through(saved(book), "{Team}{Text}", str.upper)
    assert asked == ["xa", "xb", "c"]
    answers = openpyxl.load_workbook(io.BytesIO(output)).active["D"]
    assert [cell.value for cell in answers] == [None, "Answer", "XA", None, "XB", "C"]


def test_only_a_real_per_cent_sign_scales_a_number():
    forms = {"0%": "500%", "0.0%_);[Red](0.0%)": "500%", "0\\%": "5", '0"%"': "5", "000;-000": "005"}
    sheet = (book := openpyxl.Workbook()).active
    sheet.append(["N"])
    for row, form in enumerate(forms, start=2):
        sheet.cell(row, 1, 5).number_format = form
    assert through(saved(book), "{N}")[0] == list(forms.values())


def test_a_sheet_is_chosen_by_name_and_a_formula_needs_its_value(book):
    for sheet, prompt, message in (("Dat", "{Code}", "It has Sheet, Data"), (" data", "{Twice}", "without its value")):
        with pytest.raises(TableError, match=message):
            through(book, prompt, sheet=sheet)
    calculated = edited(book, "xl/worksheets/sheet2.xml", lambda xml: xml.replace(b"</f><v />", b"</f><v>14</v>"))
    assert through(calculated, "{Twice}")[0] == ["14", ""]


def test_a_sheet_from_another_writer_has_prefixes_a_wrong_size_and_no_references():
    rows = b"".join(
        b"<x:row><x:c t='inlineStr'><x:is><x:t>%s</x:t></x:is></x:c></x:row>" % t for t in (b"a", b"b&#13;c")
    )
    xml = b"<x:worksheet xmlns:x='%s'><x:dimension ref='A1'/><x:sheetData>%s</x:sheetData></x:worksheet>" % (
        SPACE,
        rows,
    )
    asked, output = through(edited(as_workbook(TICKETS), SHEET, lambda _: xml), "{a}")
    assert asked == ["b\nc"] and workbook_rows(output) == [["a", "Answer", "Error"], ["b\rc", "ok", None]]


def test_texts_are_shared_as_excel_shares_them():
    xml = b'<worksheet xmlns="%s"><sheetData>%s</sheetData></worksheet>'
    rows = b"".join(b'<row r="%d" spans="1:1"><c r="A%d" t="s"><v>%d</v></c></row>' % (n + 1, n + 1, n) for n in (0, 1))
    kind = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    listed = b'<Override PartName="/xl/texts.xml" ContentType="%s"/></Types>' % kind
    content = edited(as_workbook(TICKETS), SHEET, lambda _: xml % (SPACE, rows))
    content = io.BytesIO(edited(content, "[Content_Types].xml", lambda types: types.replace(b"</Types>", listed)))
    with ZipFile(content, "a") as archive:
        texts = b"<si><t>a</t></si><si><r><t>0</t></r><r><t>07</t></r></si>"
        archive.writestr("xl/texts.xml", b'<sst xmlns="%s">%s</sst>' % (SPACE, texts))
    asked, output = through(content.getvalue(), "{a}")
    assert asked == ["007"] and workbook_rows(output)[1] == ["007", "ok", None]


def test_an_answer_that_no_cell_holds_says_that_it_was_shortened():
    _, output = through(as_workbook(TICKETS), "{Id}", lambda _: "🙂" * 20_000)
    *_, answer, error = workbook_rows(output)[1]
    assert answer == "🙂" * 16_383 and "shortened" in error


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (SHEET, lambda xml: xml + b" " * 2**21, "unpacks to 2 MiB"),
        (SHEET, lambda xml: xml[:-200], "damaged"),
        (SHEET, lambda xml: xml.replace(b"</row>", b"<c/>" * 100_001 + b"</row>", 1), "damaged"),
        (SHEET, lambda xml: xml.replace(b'r="4"', b'r="99999999"'), "past row 1,048,576"),
        ("xl/styles.xml", lambda xml: b"<" * 1_000_001, "too many different"),
    ],
    ids=["large", "cut", "wide", "far", "styles"],
)
def test_a_bad_workbook_is_refused(part, change, message, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_UNPACKED", 2**20)
    with pytest.raises(TableError, match=message):
        through(edited(as_workbook(TICKETS), part, change), "{Id}")
