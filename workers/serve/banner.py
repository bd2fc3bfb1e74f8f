"""What `serve` prints first. A secret appears only on the start that generated it, and each command works as pasted."""

import json
import os
import shlex
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.conf import settings

from engine.resources import find_task
from inference_site.accounts.credentials import ADMIN, is_admin_password
from inference_site.accounts.models import ApiKey
from inference_site.registry.models import ServedModel

HUB_SECONDS = 10  # that the banner may wait for a model's small files
EXAMPLES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "score": ("/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats sleep a lot.", "Paris is in France."]}),
    "classify": ("/classify", {"input": "What a fine day."}),
}


def banner(
    url: str, model: str | None, new_key: str | None, new_password: str | None, listed_keys: Sequence[str] = ()
) -> str:
    """Returns the URLs, the credentials or how to get new ones, and a curl command to try."""
    create_key = _command("key", "create", "my-app")
    given_key = os.environ.get("INFERENCE_API_KEY", "").strip()
    given_password = os.environ.get("INFERENCE_ADMIN_PASSWORD")
    if new_key:
        key, bearer = f"{new_key}  (shown only now)", new_key
    elif listed_keys:
        unusable = sum(not ApiKey.find(secret) for secret in listed_keys)
        key = "as given to --api-key" + (f", but {unusable} of them revoked or expired, or rotated" if unusable else "")
        bearer = "YOUR_KEY"
    elif given_key and ApiKey.find(given_key):
        key, bearer = "the value of INFERENCE_API_KEY", "$INFERENCE_API_KEY"
    else:
        why = "INFERENCE_API_KEY is revoked or expired, or rotated" if given_key else "shown on the first start"
        key, bearer = f"{why}; for a new one: {create_key}", f"$({create_key})"
    if new_password:
        password = f"{new_password}  (shown only now)"
    elif given_password and is_admin_password(given_password):
        password = "the value of INFERENCE_ADMIN_PASSWORD"
    else:
        why = "not INFERENCE_ADMIN_PASSWORD, until that changes" if given_password else "shown on the first start"
        password = f"{why}; for a new one: {_command('changepassword', ADMIN)}"
    lines = [
        f"API:       {url}/v1",
        f"API key:   {key}",
        f"Admin:     {url}/admin/",
        f"Username:  {ADMIN}",
        f"Password:  {password}",
        "",
    ]
    if model is None:
        lines += ["No model is enabled. Add one in the admin, or start with --model.", _curl(url, "/v1/models", bearer)]
    else:
        route, fields = EXAMPLES[_task(model)]
        body = json.dumps({"model": model, **fields})
        curl = f"{_curl(url, route, bearer)} -H 'Content-Type: application/json' -d {shlex.quote(body)}"
        lines += ["Once the model is ready, try:", curl]
    return "\n".join(["", *(f"  {line}".rstrip() for line in lines), ""])


def _task(name: str) -> str:
    """Returns a model's task. One whose files can't be read in time is taken to generate, and its worker says more."""
    if (model := ServedModel.named(name)) is None:
        return "generate"
    config, found = model.engine_config(), ["generate"]

    def find() -> None:
        with suppress(Exception):
            found.append(find_task(config))

    (thread := threading.Thread(target=find, daemon=True)).start()
    thread.join(None if Path(config.model).exists() and not config.tokenizer else HUB_SECONDS)
    return found[-1]


def _curl(url: str, route: str, bearer: str) -> str:
    return f'curl {shlex.quote(url + route)} -H "Authorization: Bearer {bearer}"'


def _command(*arguments: str) -> str:
    """Returns a shell command that runs this program, as it was started, on this data folder."""
    script = Path(sys.argv[0]).absolute()
    program = ["-m", "inference_site"] if script.name == "__main__.py" else [str(script)]
    return shlex.join([sys.executable, *program, *arguments, "--data-dir", str(settings.DATA_DIR.path)])
