"""The routes for operator keys."""

import json
import re

import pytest
from django.contrib.admin.models import LogEntry
from django.core.management import call_command

from inference_site.accounts.models import ApiKey
from inference_site.api import urls as api
from inference_site.automation import urls as operating
from inference_site.registry.models import ServedModel


def caller(client, secret):
    def call(method, path, body=None):
        headers = {"Authorization": f"Bearer {secret}"}
        return client.generic(method, path, json.dumps(body or {}), "application/json", headers=headers)

    return call


@pytest.fixture
def call(client, db):
    return caller(client, ApiKey(name="deploy", operator=True).issue())


@pytest.mark.parametrize(
    "route",
    [
        "GET /metrics",
        "GET /api/keys",
        "POST /api/keys",
        "PATCH /api/keys/1",
        "POST /api/models",
        "POST /api/models/check",
        "DELETE /api/models/1",
        "POST /api/models/1/stop",
    ],
)
def test_only_an_operator_key_gets_in(admin_client, app_key, route):
    assert caller(admin_client, app_key.issue())(*route.split()).status_code == 403
    assert caller(admin_client, "")(*route.split()).status_code == 401


def test_a_model_is_registered_changed_stopped_and_deleted_and_the_history_says_by_which_key(call):
    created = call("POST", "/api/models", {"source": "owner/a", "chat_template": " {{ 1 }}\n", "temperature": 0.2})
    model, path = created.json(), f"/api/models/{created.json()['id']}"
    assert (created.status_code, model["name"], model["state"]) == (201, "owner/a", "waiting")
    assert call("PATCH", path, model | {"replica_count": 2}).json()["replica_count"] == 2
    assert ServedModel.objects.get().engine_config().chat_template == " {{ 1 }}\n"
    assert call("POST", f"{path}/stop").json()["state"] == "stopped"
    assert [one["enabled"] for one in call("GET", "/api/models").json()["data"]] == [False]
    assert (call("DELETE", path).status_code, call("GET", path).status_code) == (200, 404)
    said = [
        entry.get_change_message().partition(", with the key “deploy")[0] for entry in LogEntry.objects.order_by("pk")
    ]
    assert said[0].startswith("Registered with Hub id or folder “owner/a”")
    assert said[1:] == ["Changed Replicas from 1 to 2", "Asked to stop", "Deleted"]


def test_a_keys_secret_is_given_once_and_works_until_it_is_revoked(call, client, model):
    key = call("POST", "/api/keys", {"name": "shop", "allowed_models": ["m"], "monthly_tokens": 5}).json()
    app, path = caller(client, key["key"]), f"/api/keys/{key['id']}"
    assert key["key"] not in call("GET", "/api/keys").text + call("GET", path).text
    assert call("PATCH", path, {"monthly_tokens": None}).json()["monthly_tokens"] is None
    assert app("GET", "/v1/models").status_code == 200
    assert call("DELETE", path).json()["state"] == "revoked"
    assert app("GET", "/v1/models").status_code == 401


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("models", "source", None),
        ("models", "name", "m"),
        ("models", "name", "a\nb"),
        ("models", "max_model_len", 0),
        ("models", "max_model_length", 10),
        ("models", "replica_count", 65),
        ("models", "temperature", 3),
        ("models", "top_p", 2),
        ("models", "chat_template", "{% if"),
        ("models", "speculative_config", {"method": "guess"}),
        ("models", "limit_mm_per_prompt", [1]),
        ("keys", "name", "a\0"),
        ("keys", "allowed_models", ["unknown"]),
        ("keys", "allowed_models", "m"),
        ("keys", "requests_per_minute", 0),
        ("keys", "monthly_tokens", 10**30),
        ("keys", "expires_at", "soon"),
    ],
)
def test_a_bad_value_is_refused_by_name(call, model, path, field, value):
    good = {"models": {"source": "owner/a"}, "keys": {"name": "shop"}}[path]
    response = call("POST", f"/api/{path}", good | {field: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert ServedModel.objects.count() == ApiKey.objects.count() == 1


@pytest.fixture(params=["command", "console", "API"])
def metrics_key(request, call, admin_client, capsys):
    if request.param == "command":
        call_command("key", "create", "prometheus", "--metrics-only")
        return capsys.readouterr().out.strip()
    if request.param == "console":
        page = admin_client.post("/admin/accounts/apikey/add/", {"name": "prometheus", "metrics_only": "on"})
        return re.search(r'credentials: "(.*?)"', page.text)[1]
    return call("POST", "/api/keys", {"name": "prometheus", "metrics_only": True}).json()["key"]


def test_a_key_for_metrics_reads_them_and_is_refused_on_every_other_route(metrics_key, client, model):
    scraper = caller(client, metrics_key)
    assert 'inference_requests_total{model="m"' in scraper("GET", "/metrics").text
    routes = {
        re.sub(r"\(\?P<.*?\)|<.*?>", "1", str(route.pattern)) for route in api.urlpatterns + operating.urlpatterns
    }
    paths = {"/" + route.removeprefix("^").removesuffix(r"\Z") for route in routes}
    for path in paths - {"/metrics", "/health", "/ready", "/docs", "/openapi.json"}:
        for method in ("GET", "POST", "PATCH", "DELETE"):
            response = scraper(method, path)
            error = response.json()["error"]
            code = error["details"]["error_code"] if path.startswith("/v1/messages") else error["code"]
            assert (response.status_code, code) == (403, "metrics_only"), path


def test_a_key_cannot_be_both_for_metrics_alone_and_an_operators(call, admin_client):
    both = {"name": "both", "operator": True, "metrics_only": True}
    assert call("POST", "/api/keys", both).json()["error"]["param"] == "metrics_only"
    assert "not both" in admin_client.post("/admin/accounts/apikey/add/", both).text
    assert "not both" in call("PATCH", f"/api/keys/{ApiKey.objects.get().pk}", {"metrics_only": True}).text
