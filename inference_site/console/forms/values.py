"""Reads a form's values as its user saw them, for the history."""

from collections.abc import Iterator, Mapping
from typing import Any

from django import forms

from inference_site.common.changes import Change


def as_shown(field: forms.Field, value: Any) -> Any:
    """Returns a value, or for a field with choices the labels of those that it has."""
    if not isinstance(field, forms.ChoiceField):
        return value
    choices: Any = field.choices
    labels, chosen = {str(key): str(label) for key, label in choices if key != ""}, field.prepare_value(value)
    if isinstance(chosen, list | tuple):
        return [labels.get(str(one), one) for one in chosen]
    return labels.get(str(chosen), chosen)


def changes_of(form: forms.ModelForm, empty_means: Mapping[str, str]) -> Iterator[Change]:
    """Yields each of a valid form's fields that the row stores as it was typed, so never a password or a secret."""
    stored = {field.name for field in form.instance._meta.get_fields()} - {"password"}
    for name, field in form.fields.items():
        if name in stored:
            old, new = (as_shown(field, value) for value in (form[name].initial, form.cleaned_data.get(name)))
            yield Change(str(form[name].label), old, new, empty_means.get(name, "empty"))
