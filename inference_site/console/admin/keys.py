"""The console's pages for API keys. A secret is shown in the response that makes it, and kept nowhere."""

import json
from typing import Any
from urllib.parse import urlsplit

from django import forms
from django.contrib import admin
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget, UnfoldAdminSelectWidget, UnfoldAdminTextInputWidget

from inference_site.accounts.models import LIMITS, ApiKey, refuse_past_expiry
from inference_site.accounts.rotation import LONGEST, check_import, describe_rotation, rotate
from inference_site.batches.revocation import cancel_revoked_work, describe_unfinished
from inference_site.console.admin.base import ConsoleAdmin
from inference_site.console.forms.secrets import UNSAVED, RotationForm
from inference_site.console.pages import READ_CONTENT, api_url, page, paged, record, require
from inference_site.jobs.limits import follow_team
from inference_site.registry.names import allowable_names, served_names
from inference_site.usage.models import tokens_this_month


class MomentInput(UnfoldAdminTextInputWidget):
    supports_microseconds = False  # a browser would show a time that has them as empty


class KeyForm(forms.ModelForm):
    """A key's form, which offers the served names and any that the key already lists."""

    allowed_models = forms.MultipleChoiceField(
        label="Models",
        required=False,
        widget=UnfoldAdminCheckboxSelectMultipleWidget,
        help_text="With none ticked, the key may use every model and alias, now and later.",
    )
    secret = forms.CharField(
        required=False,
        max_length=LONGEST,
        widget=UnfoldAdminTextInputWidget(UNSAVED),
        help_text="Paste one to import it, so that an app can keep the secret that it has.",
    )
    expires_at = forms.DateTimeField(
        label="Expires",
        required=False,
        widget=MomentInput({"type": "datetime-local", "step": 1}),
        help_text="In UTC. Empty is never. Work that the key has left unfinished by then is cancelled.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if field := self.fields.get("allowed_models"):
            names = {*allowable_names(), *self.instance.allowed_models}
            field.choices = [(name, name) for name in sorted(names)]  # type: ignore[attr-defined]

    def clean_secret(self) -> str:
        if secret := self.cleaned_data["secret"]:
            check_import(secret)
        return secret

    def clean_expires_at(self) -> Any:
        refuse_past_expiry(moment := self.cleaned_data["expires_at"], self.instance.expires_at)
        return moment


@admin.register(ApiKey)
class ApiKeyAdmin(ConsoleAdmin):
    """Lists, creates, limits, rotates and revokes keys."""

    form = KeyForm
    change_form_template = "console/keys/form.html"
    empty_means = {"allowed_models": "all", "team": "none", "expires_at": "never", **dict.fromkeys(LIMITS, "no limit")}

    def routes(self) -> list[URLPattern]:
        return [
            self.route("<int:pk>/revoke/", self.revoke, "change", "POST"),
            self.route("<int:pk>/rotation/", self.rotation, "change"),
            self.route("<int:pk>/rotate/", self.rotate, "change", "POST"),
        ]

    def get_fieldsets(self, request: HttpRequest, obj: ApiKey | None = None) -> list[Any]:
        main = ["name", "team", "allowed_models", "expires_at", "store_no_content", "operator", "metrics_only"]
        return [
            (None, {"fields": main if obj else [*main, "secret"]}),
            ("Limits", {"fields": LIMITS, "description": "Requests over a limit get a 429. Empty is no limit."}),
        ]

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        """Offers the teams in a plain menu, without Django's buttons for pop-up windows."""
        if db_field.name == "team":
            return db_field.formfield(widget=UnfoldAdminSelectWidget, empty_label="None")
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def get_queryset(self, request: HttpRequest) -> QuerySet[ApiKey]:
        keys = ApiKey.objects.annotate(used=tokens_this_month()).select_related("owner", "team")
        return keys.order_by("revoked", "-created_at")

    def has_delete_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        return False  # its requests name it, so it is revoked instead

    def list_page(self, request: HttpRequest) -> HttpResponse:
        q = request.GET.get("q", "").replace("\0", "").strip()[:100]
        keys = self.get_queryset(request).filter(Q(name__icontains=q) | Q(team__name=q) | Q(prefix=q[:8]))
        return page(request, "keys/list", "API keys", keys=paged(request, keys), q=q)

    def form_context(self, obj: ApiKey) -> dict[str, Any]:
        return {"unfinished": describe_unfinished(obj)}

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if obj.operator and "operator" in form.changed_data:
            obj.rotates_others = request.user.has_perm(READ_CONTENT)
        if change:
            obj.save(update_fields={*form.changed_data, "rotates_others"} - {"secret"})
            if "team" in form.changed_data:
                follow_team(obj)
            cancel_revoked_work()
        else:
            obj.new_secret = obj.issue(form.cleaned_data["secret"])

    def response_add(self, request: HttpRequest, obj: Any, post_url_continue: str | None = None) -> HttpResponse:
        return self._show_secret(request, obj, "New API key")  # where Django would redirect

    def rotation(self, request: HttpRequest, pk: int, form: RotationForm | None = None) -> HttpResponse:
        """Renders the form that rotates a key."""
        key = _to_rotate(request, pk)
        return page(request, "keys/rotate", "Rotate", opts=self.opts, original=key, form=form or RotationForm())

    def rotate(self, request: HttpRequest, pk: int) -> HttpResponse:
        key: Any = _to_rotate(request, pk)
        if (form := RotationForm(request.POST)).is_valid():
            try:
                key.new_secret = rotate(key, **form.cleaned_data)
            except ValidationError as error:
                form.add_error("secret", error)
        if form.errors:
            return self.rotation(request, pk, form)
        record(request.user, key, f"{describe_rotation(form.cleaned_data['overlap'])}.")
        return self._show_secret(request, key, "New secret")

    def _show_secret(self, request: HttpRequest, obj: Any, title: str) -> HttpResponse:
        """Shows a key's new secret, with an example that uses it."""
        model = next((name for name, served in served_names().items() if obj.may_use(served.name)), "my-model")
        context = {"key": obj, "api_url": json.dumps(api_url(request)), "model": json.dumps(model, ensure_ascii=False)}
        context |= {"address": urlsplit(api_url(request)), "secret": json.dumps(obj.new_secret)[1:-1]}
        return page(request, "keys/created", title, opts=self.opts, original=obj, **context)

    def revoke(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Revokes a key and cancels its unfinished work, or restores it."""
        key = get_object_or_404(ApiKey, pk=pk)
        key.revoked = "restore" not in request.POST
        unfinished = describe_unfinished(key)
        key.save(update_fields=["revoked"])
        cancel_revoked_work()
        revoked = f"Revoked, which cancelled {unfinished}." if unfinished else "Revoked."
        record(request.user, key, revoked if key.revoked else "Restored.")
        return self.to_page(key)


def _to_rotate(request: HttpRequest, pk: int) -> ApiKey:
    """Returns a key that this user may give a new secret, or raises a 404 or a 403."""
    if not (key := get_object_or_404(ApiKey, pk=pk)).has_secret:
        raise Http404
    require(
        request.user.has_perm(READ_CONTENT), "A new secret opens the key's prompts, so it takes a role that reads them."
    )
    return key
