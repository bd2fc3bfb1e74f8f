"""`compose.yaml` with its variables filled in. Compose takes its syntax for them from the shell, which does it here."""

import subprocess

import yaml

from tests.e2e.service import ROOT


def compose(**variables):
    required = {"POSTGRES_PASSWORD": "secret", "INFERENCE_SECRET_KEY": "secret"}
    return _filled(yaml.safe_load((ROOT / "compose.yaml").read_text()), required | variables)


def _filled(value, variables):
    if isinstance(value, dict):
        return {name: _filled(one, variables) for name, one in value.items()}
    if isinstance(value, list):
        return [_filled(one, variables) for one in value]
    if isinstance(value, str) and "$" in value:
        script = f"/bin/cat <<END\n{value}\nEND"
        return subprocess.check_output(["/bin/sh", "-c", script], env=variables, text=True).removesuffix("\n")
    return value
