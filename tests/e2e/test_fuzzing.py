"""Schemathesis, against the schema that the service publishes. `FUZZ_EXAMPLES` asks for more cases of each route."""

import os
import subprocess
import sys

from tests.e2e.service import ROOT, environment

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance"


def test_no_generated_request_gets_a_5xx_or_a_response_outside_the_schema(service, tmp_path):
    key = service.manage("key", "create", "fuzzing").strip()
    examples = os.environ.get("FUZZ_EXAMPLES", "5")
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"),
        *(f"--header=Authorization: Bearer {key}", f"--checks={CHECKS},response_schema_conformance"),
        *("--suppress-health-check=all", "--request-timeout=60", "--no-shrink"),
        *("--phases=examples,fuzzing", f"--max-examples={examples}", "--generation-deterministic"),
    ]
    env = environment(SCHEMATHESIS_HOOKS="tests.e2e.fuzzing", PYTHONPATH=str(ROOT), no_proxy="127.0.0.1")
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert service.client(key).get("/v1/requests").json()["data"], "no body got past the parser"
