"""Rewords the engine's messages for the console, where a setting has a label and no flag."""

import re

from django.utils.text import capfirst

from inference_site.registry.models import ServedModel

ALONE = r"(?<![\w/.\"'`-])(?P<name>--[a-z]+(?:-[a-z]+)*|[a-z]+(?:_[a-z]+)+)(?![\w/\"'`-]|\.\w)"  # not in a path
# A name of one word, such as dtype, is also plain English. It stands for the setting only in phrases like these.
IN_A_PHRASE = r"(?P<before>^|\b(?:[Ss]et|Leave|with|if) )(?P<word>[a-z]+)(?= (?:must|is|to|at|set)\b)"
NAME = re.compile(f"{ALONE}|{IN_A_PHRASE}")


def with_labels(message: str) -> str:
    """Replaces each name or flag of a model's setting with its label in the form."""
    labels = {field.name: capfirst(field.verbose_name) for field in ServedModel._meta.fields if field.editable}

    def relabel(found: re.Match[str]) -> str:
        label = labels.get((found["name"] or found["word"]).removeprefix("--").replace("-", "_"))
        return f"{found['before'] or ''}“{label}”" if label else found[0]

    return NAME.sub(relabel, message)
