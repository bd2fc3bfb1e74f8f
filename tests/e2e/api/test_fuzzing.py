"""Schemathesis, against the schema that the service publishes. `FUZZ_EXAMPLES` asks for a much longer run."""

import json
import os
import re
import subprocess
import sys
from collections import Counter

from tests.batch_files import CHAT, ended, jsonl, submit
from tests.e2e.service import ROOT, environment, wait_for

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance"
HELLO = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


def test_no_generated_request_gets_a_5xx_or_a_response_outside_the_schema(service, tmp_path):
    key = service.manage("key", "create", "fuzzing").strip()
    sdk = service.sdk.with_options(api_key=key)
    batch = ended(sdk, submit(sdk, jsonl([HELLO], CHAT), CHAT))
    ids = {"batch_id": batch.id, "file_id": batch.output_file_id, "input_file_id": batch.input_file_id}
    ids["request_id"] = ids["completion_id"] = sdk.chat.completions.create(**HELLO).id
    response = sdk.responses.create(model="tiny", input="Hello", max_output_tokens=1, background=True)
    wait_for(lambda: sdk.responses.retrieve(response.id).usage, "the response")
    ids["response_id"] = ids["previous_response_id"] = response.id
    examples = os.environ.get("FUZZ_EXAMPLES")
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"),
        *(f"--header=Authorization: Bearer {key}", f"--checks={CHECKS},response_schema_conformance"),
        *("--suppress-health-check=all", "--request-timeout=60", "--no-shrink", "--generation-deterministic"),
        f"--phases=examples,fuzzing{',coverage' if examples else ''}",
        f"--max-examples={examples or 10}",
    ]
    hooks = {"SCHEMATHESIS_HOOKS": "tests.e2e.fuzzing", "FUZZ_IDS": json.dumps(ids), "FUZZ_SERVED": "served"}
    env = environment(**hooks, PYTHONPATH=str(ROOT), PYTHONHASHSEED="0", no_proxy="127.0.0.1")
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    answered = Counter(
        re.split("[-_]", row["id"])[0]
        for row in stored(service.client(key))
        if row["status"] == "completed" and row["request"] != HELLO and row["id"] != response.id
    )
    print(answered)
    assert min(answered["chatcmpl"], answered["cmpl"], answered["msg"], answered["resp"]) > 1, (
        "no body but the schema's example reached the model"
    )
    route, served = "/v1/responses/{response_id}", (tmp_path / "served").read_text().splitlines()
    assert {f"GET {route}", f"GET {route}/input_items", f"POST {route}/cancel"} <= set(served)


def stored(client):
    page = {"has_more": True}
    while page["has_more"]:
        page = client.get("/v1/requests", params={"after": page["last_id"]} if "data" in page else {}).json()
        yield from page["data"]
