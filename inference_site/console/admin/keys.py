"""The console's pages for API keys. A new key's secret is shown in the response that creates it, and kept nowhere."""

import json
from typing import Any
from urllib.parse import urlsplit

from django import forms
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget, UnfoldAdminTextInputWidget

from inference_site.accounts.models import LIMITS, ApiKey, refuse_past_expiry
from inference_site.batches.revocation import cancel_revoked_work, describe_unfinished
from inference_site.console.admin.base import ConsoleAdmin
from inference_site.console.pages import api_url, page, paged, record
from inference_site.registry.models import ServedModel
from inference_site.usage.models import tokens_this_month


class MomentInput(UnfoldAdminTextInputWidget):
    supports_microseconds = False  # a browser would show a time that has them as empty


class KeyForm(forms.ModelForm):
    """A key's form, which offers the registered models and any that the key already lists."""

    allowed_models = forms.MultipleChoiceField(
        label="Models",
        required=False,
        widget=UnfoldAdminCheckboxSelectMultipleWidget,
        help_text="With none ticked, the key may use every model, now and later.",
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
            names = {*ServedModel.objects.values_list("name", flat=True), *self.instance.allowed_models}
            field.choices = [(name, name) for name in sorted(names)]  # type: ignore[attr-defined]

    def clean_expires_at(self) -> Any:
        refuse_past_expiry(moment := self.cleaned_data["expires_at"], self.instance.expires_at)
        return moment


@admin.register(ApiKey)
class ApiKeyAdmin(ConsoleAdmin):
    """Lists, creates, limits and revokes keys."""

    form = KeyForm
    change_form_template = "console/keys/form.html"
    empty_means = {"allowed_models": "all", "expires_at": "never", **dict.fromkeys(LIMITS, "no limit")}
    fieldsets = [
        (None, {"fields": ["name", "allowed_models", "expires_at", "operator", "metrics_only"]}),
        ("Limits", {"fields": LIMITS, "description": "Requests over a limit get a 429. Empty is no limit."}),
    ]

    def routes(self) -> list[URLPattern]:
        return [self.route("<int:pk>/revoke/", self.revoke, "change", "POST")]

    def get_queryset(self, request: HttpRequest) -> QuerySet[ApiKey]:
        return (
            ApiKey.objects.annotate(used=tokens_this_month()).select_related("owner").order_by("revoked", "-created_at")
        )

    def has_delete_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        return False  # its requests name it, so it is revoked instead

    def list_page(self, request: HttpRequest) -> HttpResponse:
        q = request.GET.get("q", "").replace("\0", "").strip()[:100]
        keys = self.get_queryset(request).filter(Q(name__icontains=q) | Q(prefix=q[:8]))
        return page(request, "keys/list", "API keys", keys=paged(request, keys), q=q)

    def form_context(self, obj: ApiKey) -> dict[str, Any]:
        return {"unfinished": describe_unfinished(obj)}

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if change:
            obj.save(update_fields=form.changed_data)
            cancel_revoked_work()
        else:
            obj.new_secret = obj.issue()

    def response_add(self, request: HttpRequest, obj: Any, post_url_continue: str | None = None) -> HttpResponse:
        """Shows the new secret, with an example that uses it, where Django would redirect."""
        model = next(filter(obj.may_use, ServedModel.enabled_names()), "my-model")
        context = {"key": obj, "api_url": json.dumps(api_url(request)), "model": json.dumps(model, ensure_ascii=False)}
        context["address"] = urlsplit(api_url(request))
        return page(request, "keys/created", "New API key", opts=self.opts, original=obj, **context)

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
