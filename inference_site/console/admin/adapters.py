"""The console's pages for LoRA adapters."""

from copy import copy
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern
from unfold.widgets import UnfoldAdminSelectWidget

from inference_site.console.admin.base import DependentAdmin
from inference_site.console.forms.wording import with_labels
from inference_site.console.pages import page, paged, record
from inference_site.registry.adapter_changes import AdapterCheck, clean_adapter, save_adapter
from inference_site.registry.adapters import Adapter
from inference_site.registry.aliases import Alias
from inference_site.registry.models import ServedModel


class AdapterForm(forms.ModelForm):
    """An adapter's form, which is refused if the nodes' check has found a problem."""

    adapter_check: AdapterCheck | None = None

    def clean(self) -> dict[str, Any]:
        if self.errors:
            return self.cleaned_data
        edited = copy(self.instance)
        for name, value in self.cleaned_data.items():
            setattr(edited, name, value)
        clean_adapter(edited)
        if self.adapter_check and (problem := self.adapter_check.problem):
            outcome = "Nothing was changed" if self.instance.pk else "It wasn't added"
            raise ValidationError({"source": f"{outcome}: {with_labels(problem)}"})
        return self.cleaned_data | {"source": edited.source}


@admin.register(Adapter)
class AdapterAdmin(DependentAdmin):
    """Lists, adds, changes and removes adapters."""

    form = AdapterForm
    governed_by = ServedModel
    change_form_template = "console/adapters/form.html"
    fields = ["name", "model", "source", "revision"]
    empty_means = {"revision": "main"}

    def routes(self) -> list[URLPattern]:
        return [self.route("<int:pk>/update/", self.update, "change", "POST")]

    def list_page(self, request: HttpRequest) -> HttpResponse:
        adapters = Adapter.objects.prefetch_related("model__replicas")
        if (base := request.GET.get("model", "")).isdecimal():
            adapters = adapters.filter(model__pk=int(base[:18]))
        return page(request, "adapters/list", "Adapters", adapters=paged(request, adapters))

    def get_readonly_fields(self, request: HttpRequest, obj: Any = None) -> list[str]:
        return ["name"] if obj else []

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "model":  # without Django's links for adding and changing a model
            return db_field.formfield(widget=UnfoldAdminSelectWidget, empty_label="Choose a model")
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def changeform_view(self, request: HttpRequest, object_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Has the nodes check it first. Django's view runs in a transaction, from which no node can be asked."""
        adapter = self.get_object(request, unquote(object_id)) if object_id and request.method == "POST" else None
        may_add = not object_id and request.method == "POST" and self.has_add_permission(request)
        if may_add or (adapter and self.has_change_permission(request)):
            form = self.get_form(request, adapter, change=bool(adapter))(request.POST, instance=adapter)
            if form.is_valid() and form.has_changed():
                vars(request)["adapter_check"] = AdapterCheck(form.instance).wait()
        return super().changeform_view(request, object_id, *args, **kwargs)

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form = super().get_form(request, *args, **kwargs)
        form.adapter_check = getattr(request, "adapter_check", None)
        return form

    def save_model(self, request: HttpRequest, obj: Any, form: Any, change: bool) -> None:
        if form.adapter_check:
            obj.accept(form.adapter_check.found)
        obj.save()

    def form_context(self, obj: Adapter) -> dict[str, Any]:
        adapter = Adapter.objects.get(pk=obj.pk)  # a form that was refused has changed `obj`
        return {"adapter": adapter, "aliases": Alias.objects.leading_to(adapter.name)}

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        *found, protected = super().get_deleted_objects(objs, request)
        return *found, [
            *protected,
            *(f"Alias: {alias}" for one in objs for alias in Alias.objects.leading_to(one.name)),
        ]

    def update(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Reads an adapter again: at the newest commit of its revision, or as its folder is now."""
        check = AdapterCheck(adapter := get_object_or_404(Adapter, pk=pk)).wait()
        try:
            if check.problem:
                raise ValidationError(check.problem)
            save_adapter(adapter, check.found)
        except ValidationError as error:
            messages.error(request, f"Nothing was changed: {with_labels(error.messages[0])}")
        else:
            messages.success(request, "It was read again, and can be served.")
            record(request.user, adapter, f"Read it again, and found the digest {check.found.digest[:12]}.")
        return self.to_page(adapter)
