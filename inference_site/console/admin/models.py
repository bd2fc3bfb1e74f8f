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
from inference_site.common.changes import in_words
from inference_site.console.admin.base import ConsoleAdmin
from inference_site.console.forms.wording import with_labels
from inference_site.console.pages import page, record
from inference_site.registry.change_checks import ChangeCheck
from inference_site.registry.model_settings import ENGINE_SETTINGS, SAMPLING_SETTINGS, VERBATIM_SETTINGS
from inference_site.registry.models import ServedModel
from inference_site.registry.moves import aliases_of
from inference_site.registry.nodes import Check, Node
from inference_site.registry.placements import MAX_REPLICAS, PLACEMENT_SETTINGS
from inference_site.registry.prices import PRICES

FOLDED = {"classes": ["collapse"]}
SAMPLING_HELP = "Used when a request leaves them out. Empty is the checkpoint's own."
PLACEMENT_HELP = "With none of these, it always runs on every node that it fits. A change here reloads nothing."
PRICES_HELP = "In the currency that you bill in. A change applies to the requests that come after it."
CHECKED = ("source", *ENGINE_SETTINGS)
UNCHECKED = "_unchecked"  # the box that saves a model which the check has refused, and which has never worked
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


class Labels(forms.CharField):
    """A list of labels, typed with commas or spaces between."""

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list) else value

    def to_python(self, value: Any) -> Any:
        return str(value or "").replace(",", " ").split()


class ServedModelForm(forms.ModelForm):
    """A model's form, whose errors name its fields by their labels."""

    change_check = ChangeCheck()

    @property
    def checked_fields(self) -> str:
        """The names of the fields that a check depends on."""
        return " ".join(CHECKED)

    def clean(self) -> dict[str, Any] | None:
        if problem := self.change_check.problem:
            outcome = "Nothing was changed" if self.instance.pk else "It wasn't registered"
            raise ValidationError({self.change_check.blamed_field: f"{outcome}: {problem}"})
        if "source" in self.changed_data and "name" not in self.changed_data and self.instance.is_named_by_mistake:
            self.cleaned_data["name"] = self.cleaned_data.get("source", "")
        return super().clean()

    def full_clean(self) -> None:
        super().full_clean()
        for errors in self.errors.values():
            errors[:] = [ValidationError(with_labels(str(message))) for message in errors]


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

    def changeform_view(self, request: HttpRequest, object_id: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Has a node check the model first. Django's view runs in a transaction, from which no node can be asked."""
        model = self.get_object(request, unquote(object_id)) if object_id and request.method == "POST" else None
        may_add = not object_id and request.method == "POST" and self.has_add_permission(request)
        if may_add or (model and self.has_change_permission(request, model)):
            form = self.get_form(request, model, change=bool(model))(request.POST, instance=model)
            if form.is_valid() and (form.instance.working or UNCHECKED not in request.POST):
                start = ChangeCheck.of_change if form.instance.working else ChangeCheck.of_untried
                vars(request)["change_check"] = start(form.instance).wait()
        return super().changeform_view(request, object_id, *args, **kwargs)

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        """Returns a form that is refused if the check that `changeform_view` made has found a problem."""
        form = super().get_form(request, *args, **kwargs, form=ServedModelForm)
        form.change_check = getattr(request, "change_check", ChangeCheck())
        return form

    def form_context(self, obj: ServedModel) -> dict[str, Any]:
        return _status(obj.pk)  # a form that was refused has changed `obj`, so it is read again

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        chosen, *found, protected = super().get_deleted_objects(objs, request)
        chosen += [f"Adapter: {adapter}" for model in objs for adapter in model.adapters.all()]
        return chosen, *found, [*protected, *(f"Alias: {alias}" for model in objs for alias in aliases_of(model))]

    def get_fieldsets(self, request: HttpRequest, obj: ServedModel | None = None) -> list[Any]:
        """Returns the form's sections, with each engine setting where its declaration puts it."""
        names = {section: [one.name for one in SETTINGS if one.section is section] for section in FormSection}
        main = ["source", "name", *names.pop(FormSection.MAIN), *(() if obj else ["replica_count"])]
        folded: list[Any] = [(str(title), {"fields": fields, **FOLDED}) for title, fields in names.items()]
        folded.insert(-1, ("Placement", {"fields": PLACEMENT_SETTINGS, "description": PLACEMENT_HELP, **FOLDED}))
        folded.insert(-1, ("Default sampling", {"fields": SAMPLING_SETTINGS, "description": SAMPLING_HELP, **FOLDED}))
        folded.insert(-1, ("Prices", {"fields": PRICES, "description": PRICES_HELP, **FOLDED}))
        return [(None, {"fields": main}), *folded]

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "node_labels":
            return Labels(required=False, widget=UnfoldAdminTextInputWidget, help_text=db_field.help_text)
        if db_field.name in VERBATIM_SETTINGS:
            kwargs["strip"] = False
        if db_field.get_internal_type() == "JSONField":
            kwargs |= {"form_class": OptionalJSON, "widget": UnfoldAdminTextInputWidget}
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def ask(self, request: HttpRequest) -> HttpResponse:
        """Starts a node's check of the model as the form has it, and renders the panel that polls for the answer."""
        pk = request.GET.get("model", "")
        model = self.get_object(request, pk) if pk else None  # for the commit that it stays on
        form = forms.modelform_factory(ServedModel, fields=CHECKED)(request.POST, instance=model)
        if form.is_valid():
            check = Check.ask(config := form.instance.engine_config(), with_weights=config.load_format != "dummy")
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
                messages.error(request, f"It was left running as it is: {with_labels(problem)}")
            else:
                getattr(model, action)()
                record(request.user, model, ACTION_HISTORY[action])
            return self.to_page(model)
        before = model.replica_count
        try:
            model.replica_count = self.opts.get_field("replica_count").clean(request.POST.get("replicas"), model)
        except ValidationError as error:
            messages.error(request, f"Replicas: {error.messages[0]}")
        else:
            model.save(update_fields=["replica_count", "updated_at"])
            record(request.user, model, f"Changed Replicas from {before} to {model.replica_count}.")
        return self.to_page(model)


def _status(pk: int) -> dict[str, Any]:
    """Returns the context of the status panel."""
    model = get_object_or_404(ServedModel.objects.prefetch_related("replicas"), pk=pk)
    labels = {field.name: field.verbose_name for field in ServedModel._meta.fields}
    tried = (
        {labels[name]: in_words(value, "") for name, value in model.reverted.tried.items()} if model.reverted else {}
    )
    return {"model": model, "tried": tried, "most_replicas": MAX_REPLICAS, "no_node": not Node.objects.up().exists()}
