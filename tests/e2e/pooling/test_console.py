"""Ranking in the playground, and pooling requests on the console's pages, in a real browser."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.e2e.api.test_console import downloaded, open_request
from tests.e2e.browser import MARKUP, follow, logged_in, press, watched_page
from tests.pooling import LABELS, WIDTH

TEXTS = ["one two", MARKUP, "banana"]


@pytest.fixture
def page(service):
    with logged_in(service) as context, watched_page(context, service) as page:
        yield page


def test_an_operator_ranks_texts_inspects_the_request_and_replays_it(service, page):
    body = {"model": "reranker", "query": "three", "documents": TEXTS}
    ranked = [one["document"]["text"] for one in service.http.post("/v1/rerank", json=body).json()["results"]]
    page.goto("/admin/playground/")
    expect(page.locator("#model option")).to_have_text(["tiny"])
    follow(page, "Rank")
    page.locator("#model").select_option("reranker")
    page.get_by_label("Query").fill("three")
    page.get_by_label("Texts, one on each line").fill("\n\n".join(TEXTS))
    page.get_by_role("button", name="Rank").click()
    expect(page.locator("#results .c-text")).to_have_text(ranked)

    follow(page, "Inspect")
    expect(page.locator("#conversation")).to_contain_text("three")
    expect(page.locator("#answer .c-text")).to_have_text(ranked)
    press(page, "Replay on")
    expect(page.locator("#verdict")).to_contain_text("identical")
    follow(page, "Original on")
    page.get_by_label("Model to replay on").select_option("embedder")
    press(page, "Replay on")
    expect(page.locator("#verdict")).to_contain_text("differ by at most")

    follow(page, "Original on")
    follow(page, "Open in the playground")
    expect(page.get_by_label("Texts, one on each line")).to_have_value("\n".join(TEXTS))
    page.locator("#model").select_option("classifier")
    page.get_by_role("button", name="Classify").click()
    expect(page.locator("#lines td:last-child")).to_have_text([re.compile("|".join(LABELS))] * 3)


def test_an_embedding_is_found_by_its_text_shown_and_exported(service, page):
    body = {"model": "embedder", "input": ["one " * 100, "a needle", *["two"] * 300], "truncate_prompt_tokens": -1}
    answer = service.http.post("/v1/embeddings", json=body).json()
    page.goto("/admin/jobs/request/?q=needle")
    expect(page.locator(f"#{answer['id']} mark")).to_have_text("needle")
    assert json.loads(downloaded(page, "Export JSONL"))["response"] == answer
    open_request(page, answer["id"])
    shown = f"302 inputs.*1 truncated.*a needle.*{WIDTH} dimensions, length 1.*first 200 of 302"
    expect(page.locator("#answer")).to_contain_text(re.compile(shown, re.S))
    expect(page.locator("#settings")).to_contain_text("truncate_prompt_tokens")

    page.goto("/admin/registry/servedmodel/")
    follow(page, "embedder")
    expect(page.locator("#info")).to_contain_text(re.compile(f"Embedding.*Dimensions{WIDTH}.*query, passage", re.S))
    follow(page, "Try it")
    expect(page.locator("#about")).to_contain_text("cosine")
