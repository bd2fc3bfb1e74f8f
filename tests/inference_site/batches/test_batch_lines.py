"""A batch file as people save it gives the clean file's lines, or a problem that names the line and the cause."""

import gzip
import io
import json
import random

import pytest

from inference_site.batches.lines import Line, Problem, read_lines
from tests.batch_files import COMPLETIONS, line

BODIES = [{"prompt": "naïve 😀\u2028\x85"}, {"prompt": "a\r\nb"}, {"prompt": "\ufeff"}]
LINES = [line(f"é{i}", body) for i, body in enumerate(BODIES)]
CLEAN = "\n".join(LINES) + "\n"


def read(content):
    return list(read_lines(io.BytesIO(content.encode() if isinstance(content, str) else content), (COMPLETIONS,)))


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (CLEAN, [1, 2, 3]),
        (CLEAN.encode("utf-8-sig"), [1, 2, 3]),
        ("\r\n".join(LINES), [1, 2, 3]),
        ("\r".join(LINES), [1, 2, 3]),
        ("\n" + "\n \t\n".join(LINES) + "  \n\n", [2, 4, 6]),
        (b"".join(f"{text}\r\n".encode("utf-8-sig") for text in LINES), [1, 2, 3]),
        ("\n".join(json.dumps(json.loads(text), sort_keys=True).replace("/", "\\/") for text in LINES), [1, 2, 3]),
    ],
)
def test_the_way_it_was_saved_changes_nothing(content, numbers):
    expected = [(number, f"é{i}", BODIES[i]) for i, number in enumerate(numbers)]
    assert [(item.number, item.custom_id, json.loads(item.body)) for item in read(content)] == expected


@pytest.mark.parametrize(
    ("content", "number", "words"),
    [
        (CLEAN.encode("utf-16"), 1, "UTF-8"),
        (line("a", {}).encode("utf-16-le"), 1, "UTF-8"),
        (f"{line('a', {})}\n{line('é', {})}".encode("cp1252"), 2, "UTF-8"),
        (gzip.compress(CLEAN.encode()), 1, "uncompressed"),
        (json.dumps(json.loads(LINES[0]), indent=2), 1, "one whole JSON object"),
        (f"[{','.join(LINES)}]", 1, "JSON array"),
        ("7", 1, "isn't a JSON object"),
        (f"{LINES[0]}\n{LINES[1]},\n", 2, "Extra data at column"),
        (CLEAN[:-10], 3, "isn't valid JSON"),
        ('{"a":' * 100_000, 1, "too deep"),
        (f"{LINES[0]}\n\n{LINES[0]}", 3, "custom_id of line 1"),
        (line(7, {}), 1, "a string, in quotes"),
        (line("x" * 513, {}), 1, "512"),
        (line("a", None), 1, "no body"),
        (line("a", {}, "/v1/embeddings"), 1, "not '/v1/embeddings'"),
        (LINES[0].replace("POST", "GET"), 1, "POST"),
        ("\ufeff\n\n", None, "no requests"),
    ],
)
def test_a_problem_names_its_line_and_its_cause(content, number, words):
    problem = next(item for item in read(content) if isinstance(item, Problem))
    assert problem.line == number and words in problem.message


@pytest.mark.parametrize("body", ['{"top_p": NaN}', '{"prompt": "\\ud83d"}', '"text"', "[1]"])
def test_whatever_is_wrong_with_a_body_is_left_to_its_row(body):
    (item,) = read(line("a", {}).replace("{}", body))
    assert (item.custom_id, item.body) == ("a", body.encode())


def test_reading_stops_at_a_limit(settings):
    settings.MAX_BATCH_ROWS, settings.MAX_BODY_BYTES = 2, 10
    assert [(type(item), item.line if isinstance(item, Problem) else item.number) for item in read(CLEAN * 2)] == [
        (Line, 1),
        (Line, 2),
        (Problem, 3),
    ]
    assert [problem.code for problem in read("x" * 2**17 + "\n" + CLEAN)] == ["line_too_long"]


def test_damage_to_one_line_never_raises_and_leaves_the_lines_before_it_alone():
    draw = random.Random(0)
    for _ in range(3000):
        damaged = bytearray(LINES[1].encode())
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(damaged))
            damaged[at : at + draw.randint(0, 3)] = draw.choice(
                [b'"', b"\\ud800", b"\\", b"{", b"\xff", b"null", b"1e999", b""]
            )
        first, second, *_ = read(f"{LINES[0]}\n".encode() + damaged)
        assert first == read(LINES[0])[0]
        if isinstance(second, Line):
            assert second.custom_id == json.loads(damaged)["custom_id"]
        else:
            assert second.line == 2 and second.message.encode().startswith(b"Line 2 ")


def test_a_url_without_v1_is_read_as_the_full_one():
    assert read(CLEAN.replace(COMPLETIONS, "/completions", 2)) == read(CLEAN)
