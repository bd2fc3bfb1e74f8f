"""Schemathesis's hooks. Left alone, its cases would name nothing that exists, or ask for answers that take minutes."""

import json
import os
import random
from pathlib import Path

import schemathesis

MOST = {"max_tokens": 4, "max_completion_tokens": 4, "max_output_tokens": 4, "n": 3}
GENERATING = ("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions", "/v1/messages", "/v1/responses")
KEPT = ("model", "messages", "prompt", "input", "query", "queries", "documents")


@schemathesis.hook
def before_call(context, case, kwargs):
    chooser = random.Random(repr((case.path_parameters, case.body)))
    if case.path == "/ready":  # which rightly says 503 of any other model
        case.query = {"model": "tiny"}
    # Schemathesis reuses ids from responses, and would delete the requests that the test counts afterwards.
    if case.method.upper() == "DELETE":
        for name in {"request_id", "completion_id", "response_id"} & (case.path_parameters or {}).keys():
            case.path_parameters[name] = f"{case.path_parameters[name]}0"
    if case.method.upper() != "DELETE" and chooser.random() < 0.75:
        real = json.loads(os.environ["FUZZ_IDS"])
        for given in (case.path_parameters, case.body):
            if isinstance(given, dict):
                given.update({name: real[name] for name in given.keys() & real.keys()})
    if not isinstance(body := case.body, dict):
        return
    if isinstance(body.get("model"), str):
        body["model"] = "tiny"
    if model := json.loads(os.environ.get("FUZZ_MODELS", "{}")).get(case.path):
        body["model"] = model
        if chooser.random() < 0.75:
            thin(body, chooser)
    if case.path == "/v1/responses" and chooser.random() < 0.75:
        body["input"] = json.dumps(body.get("input"), ensure_ascii=True)[:200]
    if case.path in GENERATING:
        if chooser.random() < 0.75:
            thin(body, chooser, is_several=case.path.endswith("/batch"))
        if body.get("max_tokens") is None:
            body["max_tokens"] = MOST["max_tokens"]
        for name, most in MOST.items():
            if type(body.get(name)) in (int, float):
                body[name] = min(body[name], most)


@schemathesis.hook
def after_call(context, case, response):
    if response.status_code == 200 and (log := os.environ.get("FUZZ_SERVED")):
        with Path(log).open("a") as served:
            print(case.method.upper(), case.path, file=served)


def thin(body, chooser, is_several=False):
    """Of dozens of random fields some nearly always clash, and such a body never reaches the model."""
    for name in sorted(body.keys() - set(KEPT)):
        if chooser.random() < 0.8:
            del body[name]
    if "messages" in body and chooser.random() < 0.75:
        messages = [{"role": "user", "content": json.dumps(body["messages"], ensure_ascii=True)[:200]}]
        body["messages"] = [messages, messages] if is_several else messages
