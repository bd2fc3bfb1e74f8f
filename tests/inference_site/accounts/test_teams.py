"""What a team's keys share: a budget, and a turn."""

from collections import Counter
from datetime import timedelta

import pytest
from django.utils import timezone

from inference_site.accounts.models import Team
from inference_site.jobs.limits import reserve_tokens, tokens_left
from inference_site.jobs.models import Request
from inference_site.usage import ledger
from inference_site.usage.models import next_month_start
from tests.batch_files import jsonl
from tests.inference_site.accounts.conftest import new_key
from tests.inference_site.conftest import INFO, answered, claim, process_batches
from workers.replica.claims import Claims

ROW = {"model": "m", "prompt": "a"}


@pytest.fixture
def team(db):
    return Team.objects.create(name="search", monthly_tokens=10)


@pytest.fixture
def keys(team):
    return [new_key(name, team=team) for name in "abc"]


def test_what_one_key_spends_stops_the_others_until_the_month_turns(call, keys, ask, replica, new_batch, monkeypatch):
    batch = new_batch(jsonl([ROW]), key=keys[2])
    answered(claim(ask(key=keys[0]).pk, replica), "abc")
    ledger.settle()
    answered(claim(ask(key=keys[1]).pk, replica), "abcde")
    process_batches()
    assert [ask(key=key) for key in keys] == ["insufficient_quota"] * 3 and isinstance(ask(), Request)
    assert batch.requests.get().error.code == "insufficient_quota"
    labels = f'{{id="{keys[0].team_id}",kind="team",name="search"}} 10.0'
    lines = call("GET", "/metrics").text.splitlines()
    assert {f"inference_budget_tokens{labels}", f"inference_budget_used_tokens{labels}"} <= set(lines)
    midnight = next_month_start()
    monkeypatch.setattr(timezone, "now", lambda: midnight)
    assert tokens_left(keys[2].pk) == 10


def test_a_reservation_must_fit_the_keys_budget_and_the_teams(team, keys, ask, replica):
    small = new_key(team=team, monthly_tokens=4)
    first, second, third = (claim(ask(key=key).pk, replica) for key in (small, small, keys[0]))
    tries = [(first, 5), (first, 3), (second, 2), (third, 8), (third, 7), (second, 1)]
    assert [reserve_tokens(*one) for one in tries] == [False, True, False, False, True, False]


def test_workers_know_of_a_teams_budget(keys, ask, replica, new_batch):
    claims = Claims(replica, INFO.max_num_seqs)
    new_batch(jsonl([ROW]), key=keys[0])
    assert claims.take_waiting()[0].may_have_budget and claims.take_offered(ask(key=keys[1]).pk).may_have_budget


@pytest.mark.parametrize("batched", [False, True])
def test_a_team_of_three_gets_as_many_slots_as_one_key(keys, app_key, ask, replica, new_batch, batched):
    claims = Claims(replica, 8 if not batched else 10)
    for key in (*keys, app_key):
        new_batch(jsonl([ROW] * 20), key=key) if batched else [ask(key=key) for _ in range(20)]
    Request.objects.update(queued_at=timezone.now() - timedelta(hours=1))
    held = Counter(attempt.row.key_id for attempt in claims.take_waiting())
    assert held == {app_key.pk: (half := held.total() // 2), **{key.pk: half // 3 for key in keys}}


def test_a_new_key_of_its_team_gets_no_more_of_a_full_queue(keys, ask, model, settings):
    settings.MAX_QUEUE = 2
    ask(key=keys[0]), ask(key=keys[0])
    assert ask(key=keys[1]) == "queue_full" and isinstance(ask(), Request)


def test_usage_stays_with_the_old_team_and_waiting_work_goes_to_the_new(call, team, keys, ask, replica):
    answered(claim(ask(key=keys[0]).pk, replica), "abc")
    waiting, new = ask(key=keys[0]), call("POST", "/api/teams", {"name": "ads"}).json()
    assert call("PATCH", f"/api/keys/{keys[0].pk}", {"team": "ads"}).json()["team"] == new["id"]
    answered(claim(waiting.pk, replica), "a")
    assert [(one["tokens_this_month"], len(one["keys"])) for one in call("GET", "/api/teams").json()["data"]] == [
        (4, 2),
        (2, 1),
    ]


def test_a_team_is_deleted_only_without_keys_and_leaves_its_usage_and_its_name(call, team, keys, ask, replica):
    answered(claim(ask(key=keys[0]).pk, replica))
    assert call("POST", "/api/teams", {"name": "search"}).json()["error"]["param"] == "name"
    assert call("DELETE", path := f"/api/teams/{team.pk}").json()["error"]["code"] == "team_in_use"
    for key in keys:
        call("DELETE", f"/api/keys/{key.pk}")
    assert [call("DELETE", path).status_code, call("GET", path).status_code] == [200, 404]
    assert call("POST", "/api/keys", {"name": "k", "team": team.pk}).json()["error"]["param"] == "team"
    assert call("GET", "/api/usage?by=team").json()["data"][0]["team"] == "search"
    assert call("POST", "/api/teams", {"name": "search"}).json()["tokens_this_month"] == 0
