"""Schemathesis's hooks. Left alone, its bodies would name no served model, or ask for answers that take minutes."""

import schemathesis

MOST = {"max_tokens": 4, "max_completion_tokens": 4, "n": 3}
GENERATING = ("/v1/chat/completions", "/v1/completions")


@schemathesis.hook
def before_call(context, case, kwargs):
    if case.path == "/ready":  # which rightly says 503 of any other model
        case.query = {"model": "tiny"}
    if not isinstance(body := case.body, dict):
        return
    if isinstance(body.get("model"), str):
        body["model"] = "tiny"
    if case.path in GENERATING:
        if body.get("max_tokens") is None:
            body["max_tokens"] = MOST["max_tokens"]
        for name, most in MOST.items():
            if type(body.get(name)) in (int, float):
                body[name] = min(body[name], most)
