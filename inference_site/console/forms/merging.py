"""Keeps a form that was left open from undoing what someone else has changed meanwhile.

A form carries a digest of each value that it was opened with. A field that its user left alone takes the present value.
One that both have changed is refused once, with the other's value.
"""

import hashlib
from contextlib import suppress
from functools import cached_property
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.http import QueryDict
from django.utils.http import urlencode

from inference_site.common.changes import in_words
from inference_site.console.forms.values import as_shown

OPENED = "_opened"  # the name of the hidden input


class MergingForm(forms.ModelForm):
    """Merges what was sent with the row as it is now. It must come first among a form's bases."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._conflicts: list[str] = []
        if self.is_bound and OPENED in self.data:
            self._merge(QueryDict(self.data[OPENED]))

    @property
    def opened(self) -> str:
        """The value of the hidden input."""
        return urlencode({name: _digest(texts) for name, texts in self._present.items()})

    @cached_property
    def _present(self) -> dict[str, list[str]]:
        """Each field's stored value, as a browser would send it."""
        fields = {name: field for name, field in self.fields.items() if self.instance.pk and not field.disabled}
        return {name: _texts(field, field.prepare_value(self[name].initial)) for name, field in fields.items()}

    def _merge(self, opened: QueryDict) -> None:
        data: Any = self.data.copy()  # type: ignore[attr-defined]
        for name, present in self._present.items():
            if opened.get(name) in (None, _digest(present)):
                continue
            if _digest(sent := _texts(self.fields[name], self[name].data)) == opened[name]:
                data.setlist(self.add_prefix(name), present)
            elif sent != present:
                self._conflicts.append(name)
        self.data = data

    def full_clean(self) -> None:
        super().full_clean()
        for name in self._conflicts:
            theirs = in_words(as_shown(self.fields[name], self[name].initial))[:200]
            self.add_error(name, f"While this form was open, someone made this “{theirs}”. Save again to replace that.")


def _texts(field: forms.Field, value: Any) -> list[str]:
    """Returns a value in one spelling, whether it was sent or is stored."""
    if isinstance(value, list | tuple):
        return sorted(map(str, value))
    with suppress(ValidationError):
        value = field.prepare_value(field.to_python(value))
    return [] if value in field.empty_values else [str(value).replace("\r\n", "\n")]


def _digest(texts: list[str]) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
