"""What YAML would take for a number, a time or a boolean is text to a flag that takes text."""

import pytest

from workers.management.commands.serve import Command


@pytest.mark.parametrize("text", ["0123456", "3.10", "12:30:45", "1_000", "0x1f", "on"])
def test_a_key_a_name_and_a_revision_are_read_as_they_are_written(tmp_path, text):
    (file := tmp_path / "serve.yaml").write_text(f"api-key: {text}\nserved-model-name: [a, {text}]\nrevision: {text}")
    options = Command().create_parser("manage.py", "serve").parse_args(["--config", str(file)])
    assert (options.api_key, options.served_model_name, options.revision) == ([text], ["a", text], text)
