"""What usage costs, how it is reported, and that it follows a renamed model."""

import csv
import io

import pytest

from inference_site.accounts.models import ApiKey, Team
from inference_site.console.charts import PERIODS, Traffic
from inference_site.jobs.models import Request, Status
from inference_site.jobs.pooled_results import complete_pooling
from inference_site.jobs.values import ChoiceOutput
from inference_site.registry.aliases import Alias
from inference_site.registry.models import ServedModel
from inference_site.usage import ledger
from inference_site.usage.models import DailyUsage, UsageBucket
from inference_site.usage.stats import TrafficStats
from inference_site.usage.tally import Tally
from tests.inference_site.accounts.conftest import new_key
from tests.inference_site.conftest import answered, claim


def lines(call, query=""):
    return call("GET", f"/api/usage?{query}").json()["data"]


def test_a_request_costs_the_prices_that_it_was_accepted_at(call, ask, model, replica, admin_client):
    answered(claim(ask().pk, replica))
    call("PATCH", f"/api/models/{model.pk}", {"input_price": 1000, "output_price": 20_000})
    answered(claim(ask().pk, replica), "abc", prompt_tokens=10)
    accepted = ask()
    call("PATCH", f"/api/models/{model.pk}", {"input_price": 5})
    answered(claim(accepted.pk, replica), "abc", prompt_tokens=10)
    assert [(line["requests"], line["cost"]) for line in lines(call)] == [(3, 0.14)]
    assert "<dd>0.14</dd>" in admin_client.get("/admin/usage/").text
    assert not replica.is_outdated(model.row().get())


@pytest.mark.parametrize(("cached_price", "cost"), [(None, 1.0), (0, 0.6), (10_000, 0.64)])
def test_cached_tokens_have_their_own_price(call, ask, model, replica, cached_price, cost):
    model.row().update(input_price=100_000, cached_price=cached_price)
    finish, request = Request.finish, claim(ask().pk, replica)
    request.finish = lambda status: None
    answered(request, prompt_tokens=10)
    request.output = [ChoiceOutput([1], "a", finish_reason="stop", cached_tokens=4)]
    finish(request, Status.COMPLETED)
    assert lines(call)[0]["cost"] == cost


def test_vectors_and_requests_that_end_without_a_worker_are_billed_too(call, ask, model, replica):
    model.row().update(input_price=10**6)
    pooling = claim(ask().pk, replica)
    pooling.prompt_tokens = 3
    complete_pooling([(pooling, [3])])
    ask(prompt_tokens=4).ask_to_cancel()
    assert lines(call)[0]["cost"] == 7


@pytest.mark.parametrize("price", [-1, "nan", "inf", 1e30, "cheap"])
def test_a_bad_price_is_refused(call, model, price):
    assert call("PATCH", f"/api/models/{model.pk}", {"input_price": price}).json()["error"]["param"] == "input_price"


def test_the_api_the_csv_and_the_page_agree(call, app_key, admin_client):
    team = Team.objects.create(name="=search")
    for day, of, cost in [("2026-01-01", team, 0.1), ("2026-01-02", team, 0.2), ("2026-01-02", None, 4)]:
        DailyUsage.objects.create(key=app_key, team=of, day=day, model_name="m", requests=1, cost=cost)
    assert lines(call) == []
    assert {line["team"]: line["cost"] for line in lines(call, "since=&by=team")} == {None: 4, "=search": 0.3}
    page = call("GET", f"/api/usage?since=&team={team.pk}&by=day&limit=1").json()
    assert (page["data"][0]["day"], page["has_more"], page["total"]["cost"]) == ("2026-01-01", True, 0.3)
    exported = admin_client.get("/admin/usage/export/?since=").content
    assert call("GET", "/api/usage?since=&format=csv").content == exported
    rows = csv.DictReader(io.StringIO(exported.decode("utf-8-sig")))
    assert sorted((row["team"], row["cost"]) for row in rows) == [("", "4.0"), ("'=search", "0.1"), ("'=search", "0.2")]
    shown = admin_client.get("/admin/usage/?since=&by=team").text
    assert all(text in shown for text in ("=search", ">0.30<", "Keys of no team", ">4.30<"))


@pytest.mark.parametrize(
    "query", ["since=soon", "since=2026-02-01&until=2026-01-01", "team=9", "key=%00", "by=week", "limit=0", "teams=1"]
)
def test_a_bad_query_is_refused_by_name(call, query):
    assert call("GET", f"/api/usage?{query}").json()["error"]["param"] == query.partition("=")[0]


@pytest.mark.parametrize("reuses_the_name", [False, True])
def test_a_renamed_model_keeps_its_charts_its_usage_its_keys_and_its_aliases(
    call, ask, model, replica, reuses_the_name
):
    key, alias = new_key(allowed_models=["m"]), Alias.objects.create(name="chat", model="m")
    answered(claim(ask(key=key).pk, replica))
    ledger.settle()
    answered(claim(ask(key=key).pk, replica))
    running = claim(ask(key=key).pk, replica)
    if reuses_the_name:  # a deleted model has left usage under the new one
        DailyUsage.objects.create(key=key, day=DailyUsage.objects.get().day, model_name="new", requests=10)
    for name in ("between", "new"):
        assert call("PATCH", f"/api/models/{model.pk}", {"name": name}).status_code == 200
    ServedModel.objects.create(name="m", source="owner/another")
    answered(running)
    ledger.settle()
    (tally := Tally(model.pk)).add("m", TrafficStats(deepest_queue=1))  # as its worker, which is still running, does
    tally.flush()
    assert not UsageBucket.objects.exclude(model_name="new")
    assert [(line["model"], line["requests"]) for line in lines(call)] == [("new", 3 + 10 * reuses_the_name)]
    assert [Traffic(PERIODS["1h"], name).charts()[0]["figure"] for name in ("new", "m")] == [3, 0]
    assert (ask("new", key).model_id, ask("m", key), ask(alias.name).model_id) == (
        model.pk,
        "model_not_allowed",
        model.pk,
    )
    assert ApiKey.objects.get(pk=key.pk).allowed_models == ["new"]
