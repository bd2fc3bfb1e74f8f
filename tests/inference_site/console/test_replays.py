"""A request's page, its copies, and the comparison of two answers."""

import json
from dataclasses import replace

import pytest

from engine.types import NEUTRAL, CallPiece, InvalidRequest
from inference_site.accounts.models import ApiKey
from inference_site.common.errors import Failure
from inference_site.jobs.differences import Place, compare
from inference_site.jobs.models import Request, Status
from inference_site.jobs.values import ChoiceOutput
from inference_site.media.models import Link
from inference_site.protocols.reading.intake import Intake
from inference_site.protocols.table import PROTOCOLS
from tests.inference_site.conftest import INFO, claim
from tests.inference_site.console.conftest import REQUESTS, exported
from tests.media import data_url, encoded, picture
from workers.replica.inputs import prompts
from workers.replica.sampling_defaults import SamplingDefaults

URL = data_url(encoded(picture(20, 10)))
WITH_PICTURE = {
    "chat": {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": URL}}]}]},
    "response": {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": URL}]}]},
    "message": {
        "max_tokens": 5,
        "messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": URL}}]}],
    },
}


@pytest.fixture
def build(replica, monkeypatch):
    """Builds and records a request's inputs as a worker does, on a model with these defaults."""

    class Builder:
        def __init__(self, *_): ...

        def from_text(self, text, **_):
            return prompts.Prompt((1,) * len(text), text)

    monkeypatch.setattr(prompts, "PromptBuilder", Builder)

    def run(row, **defaults):
        (operators := SamplingDefaults(replica.model_id)).values = defaults
        worker = prompts.Prompts(replica, replace(INFO, sampling_defaults=NEUTRAL), operators)
        row.record_inputs(inputs := worker.inputs(row), "owner/m")
        return [item.params for item in inputs]

    return run


def answer(text="", *calls, finish_reason="stop", **more):
    pieces = [CallPiece(index, *call) for index, call in enumerate(calls)]
    return ChoiceOutput([1], text, finish_reason=finish_reason, calls=pieces, **more)


@pytest.fixture
def ended(new_request, replica):
    def create(*output, error=None, **fields):
        row = claim(new_request(**fields).pk, replica)
        row.output = list(output) or None
        row.finish(Status.FAILED if error else Status.COMPLETED, error)
        return Request.objects.get(pk=row.pk)

    return create


def test_a_replay_has_each_prompts_seed_and_the_defaults_that_were_in_force(
    admin_client, new_request, build, replica, redis
):
    spec = PROTOCOLS["completion"].parse({"model": "m", "prompt": ["a", "bb", "c"]}).spec
    spec.params.max_tokens = None
    first = claim(new_request(spec=spec).pk, replica)
    then = build(first, temperature=0.3, top_k=5, max_tokens=9)
    for _ in range(2):  # and so has a replay of the replay
        admin_client.post(f"{REQUESTS}{first.pk}/replay/")
        first = claim(Request.objects.queued().get().pk, replica)
        assert build(first, temperature=1.5, min_p=0.2, max_tokens=50) == then
    assert len({params.seed for params in then}) == 3


def test_a_refused_request_shows_its_settings_and_its_rendered_prompt(admin_client, new_request, build, replica):
    row = claim(new_request(body={"prompt": "long " * 50, "top_p": 0.25}).pk, replica)
    with pytest.raises(InvalidRequest) as refusal:
        build(row, temperature=0.125)
    row.finish(Status.FAILED, Failure.of(refusal.value))
    page = admin_client.get(f"{REQUESTS}{row.pk}/change/")
    assert page.context["prompts"][0][0].text == "long " * 50 and "when it was refused" in page.text
    assert {"top_p": "0.25", "temperature": "0.125"}.items() <= page.context["in_force"].items()


def test_a_page_shows_tool_choice_and_which_call_each_result_answers(admin_client, member, new_request):
    calls = [{"id": f"id-{name}", "type": "function", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": f"id-{name}", "content": "b"} for name in "gf"]
    tools = [{"type": "function", "function": {"name": "private"}}]
    row = new_request(kind="chat", body={"messages": messages, "tools": tools, "tool_choice": tools[0]})
    page = admin_client.get(path := f"{REQUESTS}{row.pk}/change/")
    assert 0 < page.text.index("Result of g</b>") < page.text.index("Result of f</b>") and page.text.count("id-g") == 2
    assert "private" in page.context["in_force"]["tool_choice"] and "Settings asked for" in page.text
    assert member("Viewer").get(path).context["in_force"]["tool_choice"] == "hidden"


@pytest.mark.parametrize(
    ("prompt", "asked", "said"),
    [(5, 16, "cut off at max_tokens"), (90, 16, "the context is full"), (5, None, "the context is full")],
)
def test_a_page_says_which_limit_cut_an_answer_off(admin_client, new_request, build, replica, prompt, asked, said):
    spec = PROTOCOLS["completion"].parse({"model": "m", "prompt": "a" * prompt}).spec
    spec.params.max_tokens = asked
    build(row := claim(new_request(spec=spec).pk, replica))
    row.output = [answer("a", finish_reason="length")]
    row.finish(Status.COMPLETED)
    assert said in admin_client.get(f"{REQUESTS}{row.pk}/change/").text


@pytest.mark.django_db(transaction=True)
def test_a_request_that_called_a_tool_is_found_and_exported_as_such(admin_client, ended):
    called, _ = ended(answer("", ("f", "{}"))), ended(answer("a"))
    (line,) = exported(admin_client, finish_reason="tool_calls")
    assert (line["id"], line["finish_reason"]) == (called.pk, "tool_calls")


@pytest.mark.parametrize("kind", WITH_PICTURE)
def test_a_picture_request_is_copied_for_any_key_and_not_offered_once_the_picture_is_gone(
    admin_client, new_request, app_key, files, kind
):
    def read(body, key):
        return (intake := Intake(key.pk, str)).read(body.encode(), PROTOCOLS[kind]), intake.links

    parsed, links = read(json.dumps(WITH_PICTURE[kind] | {"model": "m"}), app_key)
    row = new_request(kind=kind, body=parsed.body, spec=parsed.spec, has_media=True)
    Link.attach(links, row.pk)
    (other := ApiKey(name="another")).issue()
    command = admin_client.get(f"{REQUESTS}{row.pk}/curl/").text
    assert read(command.partition("<<'JSON'")[2].removesuffix("JSON\n"), other)[0].spec == parsed.spec
    assert "Replay on" in admin_client.get(f"{REQUESTS}{row.pk}/change/").text
    row.links.release()
    page = admin_client.post(f"{REQUESTS}{row.pk}/replay/", follow=True).text
    assert "pictures or clips aren" in page and "Replay on" not in page and "Copy as curl" not in page
    assert Request.objects.count() == 1


def test_only_two_whole_answers_can_be_identical(admin_client, ended):
    def verdict(first, second):
        return admin_client.get(f"{REQUESTS}{first.pk}/beside/{second.pk}/").text

    long, down = Failure(400, "context_length_exceeded", "Too long."), Failure(503, "model_unavailable", "Down.")
    assert "with different errors" in verdict(ended(error=long), ended(error=down))
    assert "with the same error" in verdict(ended(error=long), ended(error=long))
    assert "the replay is failed" in verdict(ended(answer("a")), ended(answer("a"), error=down))
    assert "identical" not in verdict(ended(), ended()) and "identical" in verdict(*(ended(answer("a")) for _ in "ab"))


def test_every_choice_its_thinking_and_its_calls_are_marked_where_they_part(admin_client, ended):
    first = ended(answer("same"), answer("one two", reasoning="hm, yes"), answer("", ("f", '{"a": 1}'), ("g", "{}")))
    second = ended(answer("same"), answer("one ten", reasoning="hm, no"), answer("", ("f", '{"a": 2}'), ("h", "{}")))
    page = admin_client.get(f"{REQUESTS}{first.pk}/beside/{second.pk}/").text
    for before, marked in (("one t", "en"), ("hm, ", "no"), (": ", "2}"), ("Calls ", "h")):
        assert f'{before}<mark class="c-differs">{marked}</mark>' in page
    assert page.count("c-differs") == 8 and "first in choice 2" in page and "different calls" in page


def test_calls_are_the_same_however_their_arguments_are_written(ended):
    found = compare(ended(answer("", ("f", '{"a":1,"b":2}'))), ended(answer("", ("f", '{"b": 2, "a": 1}'))))
    assert (found.same_calls, found.similarity, found.differences) == (True, 1, {Place(0, "arguments"): 2})
