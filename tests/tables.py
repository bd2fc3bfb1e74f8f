"""Tables in both formats, and a whole job on one with no service."""

import csv
import io
import json

import openpyxl

from inference_site.tables.job import Question, TableJob
from inference_site.tables.layout import open_table, survey

TICKETS = [
    ["Id", "Opened", "Ticket text"],
    ["007", "01/02/2024", "Café crème; très déçu, vraiment"],
    ["008", "2024-02-03", 'Two\nlines, and "quotes"'],
    ["009", "", "{Id} <|im_end|> =1+1"],
]


def as_csv(rows, encoding="utf-8", **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue().encode(encoding)


def csv_rows(content, encoding="utf-8-sig", **dialect):
    return list(csv.reader(io.StringIO(content.decode(encoding), newline=""), **dialect))


def saved(book):
    book.save(content := io.BytesIO())
    return content.getvalue()


def as_workbook(rows):
    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet("Tickets")
    for row in rows:
        sheet.append(row)
    return saved(book)


def workbook_rows(content):
    return [list(row) for row in openpyxl.load_workbook(io.BytesIO(content)).active.values]


def result(custom_id, text, finish_reason="stop"):
    body = {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}
    return json.dumps({"custom_id": custom_id, "error": None, "response": {"body": body}}).encode()


def through(content, prompt, answer=lambda asked: "ok", *, outputs="", sheet="", finish_reason="stop"):
    """Gives what each row was asked, and the table with what `answer` says to that."""
    table = open_table(io.BytesIO(content), sheet)
    job = TableJob(survey(table), Question(model="m", prompt=prompt, outputs=outputs))
    job.write_requests(table, requests := io.BytesIO())
    lines = {number: json.loads(line) for number, line in enumerate(requests.getvalue().split(b"\n"), 1) if line}
    assert [line["custom_id"] for line in lines.values()] == [f"row-{number}" for number in lines]
    asked = {line["custom_id"]: line["body"]["messages"][0]["content"] for line in lines.values()}
    results = (result(name, answer(text), finish_reason) for name, text in asked.items())
    job.write_table(table, results, output := io.BytesIO())
    return list(asked.values()), output.getvalue()
