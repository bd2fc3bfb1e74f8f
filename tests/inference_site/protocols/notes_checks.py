"""What `test_new_protocol.py` runs once the protocol of `notes.py` is in the table."""

import json
import re

import pytest

from inference_site.api.schema.views import document
from inference_site.jobs.messaging.broker import broker, listener_channel, queue_name
from inference_site.jobs.models import Request
from inference_site.jobs.values import Ended
from inference_site.protocols.table import PROTOCOLS
from tests.batch_files import jsonl
from tests.e2e.service import wait_for
from tests.inference_site.conftest import answered, claim, process_batches, upload
from tests.inference_site.console.conftest import REQUESTS, exported, member  # noqa: F401
from tests.web_server import bearer, response_on, web  # noqa: F401

# ruff: noqa: F811

ROUTE = "/v1/notes"
BODY = {"writer": "m", "topic": "three rivers"}


@pytest.mark.parametrize("live", [False, True])
def test_its_route_answers_whole_and_as_a_stream(web, replica, redis, live):
    wait_for(lambda: redis.pubsub_numsub(listener_channel(web.application.relay.listener))[0][1], "the relay to listen")
    sent = web.post(ROUTE, json.dumps(BODY | {"live": live}).encode(), **(key := bearer()))
    wait_for(lambda: redis.llen(queue_name(replica.model_id)), "the request")
    answered(row := claim(Request.objects.get().id, replica), "Nile")
    broker().tell_listener(row.listener, [Ended(row.id)])
    note, received = {"ref": row.id, "words": "Nile"}, response_on(sent).read()
    assert received == b'data: {"more":"Nile"}\n\n' if live else json.loads(received) == note
    assert web.client(key).get(f"/v1/requests/{row.id}").json()["response"] == note


def test_its_route_refuses_in_its_own_shape(web, model):
    client = web.client(bearer())
    for response, status, code in [
        (web.client().post(ROUTE, json=BODY), 401, "invalid_api_key"),
        (client.post(ROUTE, content=b"{"), 400, "invalid_json"),
        (client.post(ROUTE, json=BODY | {"topic": 1}), 400, "invalid_value"),
        (client.post(ROUTE, json=BODY | {"writer": "absent"}), 404, "model_not_found"),
        (client.get(ROUTE), 405, "method_not_allowed"),
    ]:
        assert (response.status_code, response.json()) == (status, {"fault": code})


def test_a_batch_runs_its_bodies_and_writes_its_answers_and_errors(client, app_key, replica, files):
    file = upload(jsonl([BODY, {"writer": "m"}], ROUTE), app_key)
    headers = {"Authorization": f"Bearer {app_key.issue()}"}
    asked = {"input_file_id": file.id, "endpoint": ROUTE}
    assert client.post("/v1/batches", asked, "application/json", headers=headers).status_code == 200
    process_batches()
    answered(row := claim(Request.objects.queued().get().id, replica), "Nile")
    process_batches()
    batch = app_key.batches.get()
    output, error = (json.loads(batch.kept_file(pk).read()) for pk in (batch.output_file_id, batch.error_file_id))
    assert output["response"]["body"] == {"ref": row.id, "words": "Nile"}
    assert error["response"]["body"] == {"fault": "invalid_value"}


def test_the_schema_describes_it_by_its_own_structs_alone():
    operation, schemas = document()["paths"][ROUTE]["post"], document()["components"]["schemas"]
    named = set(re.findall(r"#/components/schemas/(\w+)", text := json.dumps(operation)))
    assert named == {"NoteRequest", "Note", "NoteEvent", "NoteFault"} and "[DONE]" not in text
    assert operation["requestBody"]["content"]["application/json"]["example"] == PROTOCOLS["note"].example
    assert ROUTE in schemas["BatchRequest"]["properties"]["endpoint"]["enum"]
    assert {"$ref": "#/components/schemas/Note"} in schemas["RequestObject"]["properties"]["response"]["anyOf"]


def test_the_console_shows_finds_exports_replays_and_deletes_its_request(member, app_key, model, replica):
    protocol, client = PROTOCOLS["note"], member("Operator", "Prompt reader")
    fields = {"kind": "note", "key": app_key, "model": model, "model_name": "m", "body": BODY}
    row = Request.objects.create(id=protocol.new_id(), spec=protocol.parse(BODY).spec, **fields)
    answered(claim(row.id, replica), "Nile", seed=7)
    page = client.get(f"{REQUESTS}{row.id}/change/").text
    assert "three rivers" in page and "Nile" in page and "Open in the playground" not in page
    for query in (row.id, "three rivers"):
        assert [found for found, _ in client.get(REQUESTS, {"q": query}).context["rows"]] == [row]
    assert exported(client)[0]["response"] == {"ref": row.id, "words": "Nile"}
    curl = client.get(f"{REQUESTS}{row.id}/curl/").text
    assert ROUTE in curl and json.loads(curl.split("JSON")[1].strip("'")) == BODY
    assert "Nile" in client.post(f"{REQUESTS}{row.id}/replay/", follow=True).text
    assert [seed for seed, _ in Request.objects.queued().get().spec.pinned] == [7]
    client.post(re.search(r'href="([^"]*/delete/)"', page)[1], {"post": "yes"})
    assert not Request.objects.filter(pk=row.id).exists()
