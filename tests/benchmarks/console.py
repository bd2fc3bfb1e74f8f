"""The console's pages over many stored requests: timed over HTTP on a running service, and their queries counted."""

import io
import os
import secrets
import statistics
import time
from contextlib import redirect_stdout
from datetime import timedelta

import django
from django.core.management import call_command
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

from tests.e2e.service import CREDENTIALS, Service

LIST = "jobs/request/?"


def pages(folder, rows, repeats, data_dir, database_url):
    data_dir, env = (
        data_dir or folder,
        {"DATABASE_URL": database_url or "", "INFERENCE_SECRET_KEY": secrets.token_hex()},
    )
    data_dir.mkdir(exist_ok=True)
    os.environ.update(env, DJANGO_SETTINGS_MODULE="inference_site.settings", INFERENCE_DATA_DIR=str(data_dir))
    django.setup()
    from django.contrib.auth.models import User

    from inference_site.jobs.models import Request
    from tests.benchmarks.stored import fill

    call_command("migrate", verbosity=0)
    if not Request.objects.exists():
        fill(rows)
    yield {"database": connection.vendor, "rows": Request.objects.count()}
    service = Service(data_dir, **CREDENTIALS, **env).__enter__()
    try:
        service.wait_until_ready()
        (local := Client()).force_login(User.objects.get(username="admin"))
        service.http.cookies.update({name: cookie.value for name, cookie in local.cookies.items()})
        for name, path in _paths().items():
            seconds = [_time(service, f"/admin/{path}") for _ in range(repeats)]
            with CaptureQueriesContext(connection) as queries:
                assert local.get(f"/admin/{path}").status_code == 200
            times = {"median_s": round(statistics.median(seconds), 3), "max_s": round(max(seconds), 3)}
            yield {"page": name, **times, "queries": len(queries)}
    finally:
        with redirect_stdout(io.StringIO()):  # its log
            service.__exit__()


def _time(service, path):
    start = time.perf_counter()
    response = service.http.get(path)
    assert response.status_code == 200 and 'role="alert">' not in response.text
    return time.perf_counter() - start


def _paths():
    """A filter that matches nothing, or only the oldest rows, is the worst case: it walks the whole index."""
    from inference_site.accounts.models import ApiKey
    from inference_site.jobs.models import Request
    from inference_site.registry.models import ServedModel

    models, keys = (dict(table.objects.values_list("name", "pk")) for table in (ServedModel, ApiKey))
    oldest, model, key = Request.objects.earliest("created_at"), models["model-0"], keys["Team 1"]
    since, until = (f"{oldest.created_at + timedelta(days=days):%Y-%m-%dT%H:%M}" for days in (1, 2))
    return {
        "dashboard": "",
        "dashboard, a month": "?period=30d",
        "list": LIST,
        "list, a deep page": f"{LIST}after={until}_a",
        "model": f"{LIST}model={model}",
        "model, no match": f"{LIST}model={models['unused']}",
        "key": f"{LIST}key={key}",
        "key, no match": f"{LIST}key={keys['unused']}",
        "status": f"{LIST}status=failed",
        "status, no match": f"{LIST}status=running",
        "finish reason": f"{LIST}finish_reason=length",
        "finish reason, no match": f"{LIST}finish_reason=tool_calls",
        "batch, the oldest": f"{LIST}batch={oldest.batch_id}",
        "in no batch": f"{LIST}batch=none",
        "time": f"{LIST}since={since}&until={until}",
        "five filters, no match": f"{LIST}model={model}&key={key}&status=failed&finish_reason=stop&age=30d",
        "search, an id": f"{LIST}q={oldest.pk}",
        "search": f"{LIST}q=river+mountain",
        "search, no match": f"{LIST}q=nowhere",
        "search, its words but never the phrase": f"{LIST}q=river+river+river+river+river+river+mountain",
        "search outside ASCII, no match": f"{LIST}q=%D0%9D%D0%B8%D0%B3%D0%B4%D0%B5+%C3%A9t%C3%A9",
        "search among the failed, no match": f"{LIST}q=nowhere&status=failed",
        "one request": f"jobs/request/{oldest.pk}/change/",
        "batches": "batches/batch/",
        "one batch": f"batches/batch/{oldest.batch_id}/change/",
        "spreadsheets": "console/spreadsheet/",
        "trials": "console/trialbatch/",
        "a new trial": f"console/trialbatch/new/?model={model}",
        "history": "history/",
        "keys": "accounts/apikey/",
        "usage": "usage/",
    }
