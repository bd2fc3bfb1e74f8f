"""The forms' fields for a key's secret: importing one, and rotating it."""

from datetime import timedelta

from django import forms

from inference_site.accounts.rotation import LONGEST

OVERLAPS = {
    0: "Stops working now",
    3600: "Works for another hour",
    86400: "Works for another day",
    7 * 86400: "Works for another week",
    30 * 86400: "Works for another 30 days",
}
UNSAVED = {"autocomplete": "off", "spellcheck": "false", "placeholder": "Empty generates one"}


class RotationForm(forms.Form):
    """What to do with a key's old secret, and perhaps the new one."""

    overlap = forms.TypedChoiceField(
        label="The old secret", choices=OVERLAPS.items(), coerce=lambda seconds: timedelta(seconds=int(seconds))
    )
    secret = forms.CharField(
        label="The new secret", required=False, max_length=LONGEST, widget=forms.TextInput(UNSAVED)
    )
