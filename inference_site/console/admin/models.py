"""The console's pages for models. They only change rows, which nodes notice within a second."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.urls import URLPattern
from unfold.widgets import UnfoldAdminTextInputWidget

from engine.types import SETTINGS, FormSection
from inference_site.console.admin.base import ConsoleAdmin
from inference_site.console.pages import page, record
from inference_site.registry.change_checks import ChangeCheck
from inference_site.registry.model_settings import ENGINE_SETTINGS, SAMPLING_SETTINGS, VERBATIM_SETTINGS
from inference_site.registry.models import MAX_REPLICAS, ServedModel
from inference_site.registry.nodes import Check, Node
from inference_site.registry.prices import PRICES

FOLDED = {"classes": ["collapse"]}
SAMPLING_HELP = "Used when a request leaves them out. Empty is the checkpoint's own."
PRICES_HELP = "In the currency that you bill in. A change applies to the requests that come after it."
ACTION_HISTORY = {
    "start": "Started.",
    "stop": "Stopped.",
    "restart": "Restarted.",
    "update": "Asked for the newest commit.",
}


class OptionalJSON(forms.JSONField):
    """A JSON field that shows None as empty, and not as "null"."""

    def prepare_value(self, value: Any) -> Any:
        return "" if value is None else super().prepare_value(value)


@admin.register(ServedModel)
class ServedModelAdmin(ConsoleAdmin):
    """Lists, checks, registers, changes, starts and stops models."""

    change_form_template = "console/models/form.html"

    def routes(self) -> list[URLPattern]:
        return [
            self.route("check/", self.ask, "add", "POST"),
            self.route("check/<int:pk>/", self.findings, "add"),
            self.route("<int:pk>/status/", self.status, "view"),
            self.route("<int:pk>/control/", self.control, "change", "POST"),
        ]

    def list_page(self, request: HttpRequest) -> HttpResponse:
        models = ServedModel.objects.prefetch_related("replicas")
        return page(request, "models/list", "Models", models=models, no_node=not Node.objects.up().exists())

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        """Has a node check a change first. Django's view runs in a transaction, from which no node can be asked."""
        model = self.get_object(request, unquote(object_id)) if request.method == "POST" else None
        if model and self.has_change_permission(request, model):
            form = self.get_form(request, model, change=True)(request.POST, instance=model)
            if form.is_valid():
                vars(request)["change_check"] = ChangeCheck.of_change(model).wait()
        return super().change_view(request, object_id, *args, **kwargs)

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        """Returns a form that is refused if the check that `change_view` made has found a problem."""
        change_check = getattr(request, "change_check", ChangeCheck())

        class CheckedForm(forms.ModelForm):
            def clean(self) -> dict[str, Any] | None:
                if change_check.problem:
                    raise ValidationError({change_check.blamed_field: f"Nothing was changed: {change_check.problem}"})
                return super().clean()

        return super().get_form(request, *args, **kwargs, form=CheckedForm)

    def form_context(self, obj: ServedModel) -> dict[str, Any]:
        return _status(obj.pk)  # a form that was refused has changed `obj`, so it is read again

    def get_fieldsets(self, request: HttpRequest, obj: ServedModel | None = None) -> list[Any]:
        """Returns the form's sections, with each engine setting where its declaration puts it."""
        names = {section: [one.name for one in SETTINGS if one.section is section] for section in FormSection}
        main = ["source", "name", *names.pop(FormSection.MAIN), *(() if obj else ["replica_count"])]
        folded: list[Any] = [(str(title), {"fields": fields, **FOLDED}) for title, fields in names.items()]
        folded.insert(-1, ("Default sampling", {"fields": SAMPLING_SETTINGS, "description": SAMPLING_HELP, **FOLDED}))
        folded.insert(-1, ("Prices", {"fields": PRICES, "description": PRICES_HELP, **FOLDED}))
        return [(None, {"fields": main}), *folded]

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name in VERBATIM_SETTINGS:
            kwargs["strip"] = False
        if db_field.get_internal_type() == "JSONField":
            kwargs |= {"form_class": OptionalJSON, "widget": UnfoldAdminTextInputWidget}
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def ask(self, request: HttpRequest) -> HttpResponse:
        """Starts a node's check of the model as the form has it, and renders the panel that polls for the answer."""
        pk = request.GET.get("model", "")
        model = self.get_object(request, pk) if pk else None  # for the commit that it stays on
        form = forms.modelform_factory(ServedModel, fields=["source", *ENGINE_SETTINGS])(request.POST, instance=model)
        if form.is_valid():
            check = Check.ask(form.instance.engine_config())
        else:
            name, problems = next(iter(form.errors.items()))
            check = Check(problem=f"{form[name].label}: {problems[0]}")
        return render(request, "console/check.html", {"check": check})

    def findings(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Renders the panel of a check, with its answer once there is one."""
        return render(request, "console/check.html", {"check": get_object_or_404(Check, pk=pk).poll()})

    def status(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Renders the live panel of a model's state and replicas."""
        return render(request, "console/models/status.html", _status(pk))

    def control(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Starts, stops, restarts or updates a model, or else sets its number of replicas."""
        model = get_object_or_404(ServedModel, pk=pk)
        if (action := request.POST.get("action", "")) in ACTION_HISTORY:
            if problem := ChangeCheck.of_action(model, action).wait().problem:
                messages.error(request, f"It was left running as it is: {problem}")
            else:
                getattr(model, action)()
                record(request.user, model, ACTION_HISTORY[action])
            return self.to_page(model)
        try:
            model.replica_count = self.opts.get_field("replica_count").clean(request.POST.get("replicas"), model)
        except ValidationError as error:
            messages.error(request, f"Replicas: {error.messages[0]}")
        else:
            model.save(update_fields=["replica_count", "updated_at"])
            record(request.user, model, f"Set replicas to {model.replica_count}.")
        return self.to_page(model)


def _status(pk: int) -> dict[str, Any]:
    """Returns the context of the status panel."""
    model = get_object_or_404(ServedModel.objects.prefetch_related("replicas"), pk=pk)
    labels = {field.name: field.verbose_name for field in ServedModel._meta.fields}
    tried = {labels[name]: value for name, value in model.reverted.tried.items()} if model.reverted else {}
    return {"model": model, "tried": tried, "most_replicas": MAX_REPLICAS, "no_node": not Node.objects.up().exists()}
