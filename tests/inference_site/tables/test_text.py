"""CSV as people save it gives the prompts of a clean file, and comes back as it went in."""

import json
import random

import pytest

from inference_site.tables.outputs import Outputs
from inference_site.tables.values import TableError
from tests.tables import TICKETS, as_csv, csv_rows, through

PROMPT = "{Id}|{Opened}|{Ticket text}"
ASKED = ["|".join(row) for row in TICKETS[1:]]
TITLES = [[], [["Tickets, March"], []], [["Exported", "today"]], [["Tickets", "", ""], ["", "", ""]], [list("abc"), []]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_is_read_however_it_was_saved_and_keeps_its_form(encoding, delimiter):
    for title in TITLES:
        for ending in ("\r\n", "\n"):
            rows = [*title, *TICKETS[:2], [], ["", "", ""], *TICKETS[2:], []]
            content = as_csv(rows, encoding, delimiter=delimiter, lineterminator=ending)
            asked, output = through(content, PROMPT.upper().replace(" ", "_"), lambda _: "日本")
            assert asked == ASKED
            added = [["Answer", "Error"], *[["日本", ""]] * 3]
            expected = [row + added[TICKETS.index(row)] if row in TICKETS else row for row in rows]
            encoding_out = "utf-8-sig" if encoding == "cp1252" else encoding
            assert output == as_csv(expected, encoding_out, delimiter=delimiter, lineterminator=ending)


@pytest.mark.parametrize(
    ("content", "asked"),
    [
        (b'Text\nhello\n"a, b"\nx; y', ["hello", "a, b", "x; y"]),
        (b"Text\nHello, it broke\nok\nWell, no, thanks", ["Hello, it broke", "ok", "Well, no, thanks"]),
        (b'Text\nRe | a\nRe | b | c\n"d, e; f"', ["Re | a", "Re | b | c", "d, e; f"]),
        (b"A title\nN, Text\n1, a\n2, b", ["a", "b"]),
        (b'A title\nBy,me,today\n\nN,Text\n1,"a, b, c, d, e, f, g"', ["a, b, c, d, e, f, g"]),
        (b"My list\n\nText\nhello\nbye", ["hello", "bye"]),
        (b"sep=;\r\nText;N\r\na,b,c;1,5\r\n", ["a,b,c"]),
        (b"N;Text\n1,5;a\n2,5;b\n", ["a", "b"]),
        (b",Text\r0,a\r1,b\r", ["a", "b"]),
        (b'N, Text\n1, "a, b"\n2, c', ["a, b", "c"]),
        (b"N,Text\n1\n2,b", ["", "b"]),
        (
            "N;Text\n1;Здравствуйте, где мой заказ?\n2;Спасибо за помощь\n".encode("cp1251"),
            ["Здравствуйте, где мой заказ?", "Спасибо за помощь"],
        ),
    ],
)
def test_other_shapes(content, asked):
    assert through(content, "{Text}")[0] == asked


def test_random_cells_reach_the_prompt_and_come_back_unchanged():
    draw = random.Random(0)
    for _ in range(200):
        width, delimiter = draw.randint(2, 5), draw.choice(",;\t")
        cells = [
            ["".join(draw.choices('ab0 ,;"\n{}é=', k=draw.randint(0, 6))) for _ in range(width - 1)] for _ in range(6)
        ]
        rows = [[f"c{column}" for column in range(width)], *([str(n), *row] for n, row in enumerate(cells))]
        asked, output = through(as_csv(rows, delimiter=delimiter), "<{c0}{c1}>", lambda text: text)
        assert asked == [f"<{row[0]}{row[1].strip(' ')}>" for row in rows[1:]]
        assert csv_rows(output, delimiter=delimiter)[1:] == [[*r, a, ""] for r, a in zip(rows[1:], asked, strict=True)]


@pytest.mark.parametrize(
    ("content", "prompt", "message"),
    [
        (as_csv(TICKETS), "{Tiket text}", "no column “Tiket text”. Did you mean {Ticket text}?"),
        (as_csv(TICKETS), "{008}", "no column “008”"),
        (as_csv(TICKETS), "{{Id}}", "uses no column"),
        (b"a,a\n1,2", "{A}", "2 columns named"),
        (b"", "{a}", "is empty"),
        (b"a,b\n", "{a}", "no rows under it"),
        (b'a,b\n1,"open\n2,3\n', "{a}", "Row 2 has a quote that is never closed"),
        (b"a,b\n1,2\n3,4\n5,six, seven\n", "{b}", "Row 4 has 3 cells, and the header has 2"),
        ("a,b\n1,éèàù\n".encode() + b"2,\xff\n", "{a}", "Row 3 isn't UTF-8"),
        (b"a\n" + b"x" * 200_000, "{a}", "cell of over 131,072 characters"),
        (b"a," * 2000, "{a}", "limit is 1,000"),
        (b"a\n" + b"1\n" * 11, "{a}", "limit of 10 rows"),
        (b"a\n" + b"1\n" * 100 + b'"never read', "{a}", "limit of 10 rows"),
        (b"\x1f\x8b\x08\0\0\0", "{a}", "Save"),
        (b"\xd0\xcf\x11\xe0", "{a}", "old .xls"),
        (b"PK\3\4 and no more", "{a}", "damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_before_anything_runs(content, prompt, message, settings):
    settings.MAX_BATCH_ROWS = 10
    with pytest.raises(TableError) as refusal:
        through(content, prompt)
    assert message in str(refusal.value)


def test_braces_that_name_no_column_stay_text():
    assert through(b"a\n1", 'As {"x": {"y": 1}} or {} or {{a}}: { A }')[0] == ['As {"x": {"y": 1}} or {} or {a}: 1']


def test_nothing_that_is_added_is_a_formula_and_no_heading_repeats():
    answers = iter(["=1+1", " @x", "-2+3", "+A1", "-5"])
    rows = [["n", "error"], *(["-1", "+44 20"] for _ in range(5))]
    _, output = through(as_csv(rows), "{n}", lambda _: json.dumps({"=a": next(answers), "N": -3}), outputs="=a\nN: int")
    assert csv_rows(output)[0] == ["n", "error", "'=a", "N (2)", "Error (2)"]
    assert csv_rows(output)[1:] == [
        ["-1", "+44 20", text, "-3", ""] for text in ["'=1+1", "' @x", "'-2+3", "'+A1", "-5"]
    ]


def test_an_answer_holds_no_formula_for_a_program_that_also_splits_at_semicolons():
    assert through(b"n\n1", "{n}", lambda _: "a;=1+1")[1].endswith(b'1,"a;=1+1",""')


def test_an_answer_that_was_cut_off_says_so():
    for outputs, kept in (("", '{"a'), ("a", "")):
        _, output = through(b"n\n1", "{n}", lambda _: '{"a', outputs=outputs, finish_reason="length")
        assert csv_rows(output)[1] == ["1", kept, "The answer was cut off at its limit of tokens."]


def test_output_columns_are_a_list_or_a_schema():
    listed = Outputs("Mood: good, n/a\r\n\r\nUrgent: Yes / No\nScore: number\nWhy")
    assert list(listed.schema["properties"].values()) == [
        {"type": "string", "enum": ["good", "n/a"]},
        *({"type": kind} for kind in ("boolean", "number", "string")),
    ]
    assert '"Mood": one of "good", "n/a"' in listed.instruction
    wrapped = json.dumps({"name": "x", "schema": {"properties": listed.schema["properties"]}})
    assert Outputs(wrapped).schema == listed.schema
    assert Outputs('{"enum": ["a", "b"]}').cells('"b"') == ["b"]
    for bad in ("Score: interger", "a\nA", '{"a": ["b"]}', "{broken", "\n".join(map(str, range(200)))):
        with pytest.raises(TableError):
            Outputs(bad)
