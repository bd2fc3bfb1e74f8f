"""The console's pages for aliases."""

from copy import copy
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import ValidationError
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern
from unfold.widgets import UnfoldAdminSelectWidget

from inference_site.console.admin.base import DependentAdmin
from inference_site.console.pages import page, paged, record
from inference_site.registry.aliases import POINTERS, Alias
from inference_site.registry.models import ServedModel
from inference_site.registry.moves import change_alias, edit_alias, undo_move
from inference_site.registry.names import answering, target_names

CANDIDATE_HELP = "Try a model on some of the traffic. To promote it, choose it as the model above."


class AliasForm(forms.ModelForm):
    """An alias's form, which offers the served names and any that the alias already has."""

    class Meta:
        widgets = dict.fromkeys(POINTERS, UnfoldAdminSelectWidget)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        names = target_names()
        for field in self.fields.keys() & POINTERS:
            offered = sorted({*names, getattr(self.instance, field)} - {""})
            nothing = "Choose a model" if field == "model" else "None"
            self.fields[field].widget.choices = [("", nothing), *((name, name) for name in offered)]

    def clean(self) -> dict[str, Any]:
        if self.errors:
            return self.cleaned_data
        edit_alias(edited := copy(self.instance), **self.cleaned_data)
        return edited.settings


@admin.register(Alias)
class AliasAdmin(DependentAdmin):
    """Lists, creates and moves aliases, and undoes a move."""

    form = AliasForm
    governed_by = ServedModel
    change_form_template = "console/aliases/form.html"
    empty_means = dict.fromkeys(POINTERS, "none")
    fieldsets = [
        (None, {"fields": ["name", "model", "fallback"]}),
        ("Candidate", {"fields": ["candidate", "candidate_share"], "description": CANDIDATE_HELP}),
    ]

    def routes(self) -> list[URLPattern]:
        return [self.route("<int:pk>/undo/", self.undo, "change", "POST")]

    def list_page(self, request: HttpRequest) -> HttpResponse:
        aliases = paged(request, Alias.objects.all())
        rows = [_status(alias) for alias in aliases]
        return page(request, "aliases/list", "Aliases", aliases=aliases, rows=rows)

    def form_context(self, obj: Alias) -> dict[str, Any]:
        return _status(Alias.objects.get(pk=obj.pk))  # a form that was refused has changed `obj`

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        change_alias(obj, **obj.settings)

    @transaction.atomic
    def undo(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Undoes the move that the page showed, and no later one."""
        alias = get_object_or_404(Alias.objects.select_for_update(), pk=pk)
        if request.POST.get("seen") != alias.updated_at.isoformat():
            messages.warning(request, "It has changed since that page was loaded, so nothing was undone.")
            return self.to_page(alias)
        before = alias.routing
        try:
            undo_move(alias)
        except ValidationError as error:
            messages.error(request, f"Nothing was undone: {error.messages[0]}")
        else:
            record(request.user, alias, f"Undid the last move, from {before} back to {alias.routing}.")
        return self.to_page(alias)


def _status(alias: Alias) -> dict[str, Any]:
    """Returns an alias with the target that answers for it now, and a state for its badge."""
    target = answering(alias)
    state = target.state if target else "stopped"
    if target and target.is_up and target.name != alias.model:
        state = "on_fallback"
    return {"alias": alias, "target": target, "state": state}
