"""Batch files, and running them through the SDK."""

import json

from tests.e2e.service import wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENDED = ("completed", "failed", "cancelled", "expired")


def line(custom_id, body, url=COMPLETIONS):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def jsonl(bodies, url=COMPLETIONS):
    return "".join(line(f"row-{i}", body, url) + "\n" for i, body in enumerate(bodies)).encode()


def submit(sdk, content, url=COMPLETIONS, **options):
    file = sdk.files.create(file=("rows.jsonl", content), purpose="batch")
    return sdk.batches.create(input_file_id=file.id, endpoint=url, **{"completion_window": "24h"} | options)


def ended(sdk, batch):
    return wait_for(lambda: (now := sdk.batches.retrieve(batch.id)).status in ENDED and now, "the batch's end")


def results(sdk, file_id):
    return [json.loads(text) for text in sdk.files.content(file_id).text.splitlines()] if file_id else []


def choices(result):
    return result["response"]["body"]["choices"]
