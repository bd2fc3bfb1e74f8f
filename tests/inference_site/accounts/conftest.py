import json

import pytest

from inference_site.accounts.models import ApiKey
from inference_site.common.errors import ApiError
from inference_site.jobs import dispatch
from inference_site.jobs.models import Request
from inference_site.protocols.openai.completions import PROTOCOL


@pytest.fixture
def call(client, db):
    """Calls a route with an operator key, or with the given secret."""
    operator = ApiKey(name="deploy", operator=True).issue()

    def send(method, path, body=None, secret=operator):
        content, headers = "" if body is None else json.dumps(body), {"Authorization": f"Bearer {secret}"}
        return client.generic(method, path, content, "application/json", headers=headers)

    return send


@pytest.fixture
def ask(app_key, redis):
    """Submits a completion, and gives the stored request or the refusal's code."""

    def submit(name="m", key=app_key, prompt="a", **columns):
        spec = PROTOCOL.parse({"model": name, "prompt": prompt}).spec
        given = {"key": ApiKey.objects.get(pk=key.pk), "body": {"prompt": prompt}, "spec": spec, **columns}
        try:
            return dispatch.submit(Request(id=PROTOCOL.new_id(), kind=PROTOCOL.kind, model_name=name, **given))
        except ApiError as error:
            return error.failure.code

    return submit


def new_key(name="another app", **fields):
    (key := ApiKey(name=name, **fields)).issue()
    return key
