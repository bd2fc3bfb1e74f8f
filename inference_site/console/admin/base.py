"""The base of the console's admin classes."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from django.contrib import admin
from django.db import connection
from django.db.models import JSONField, Model
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.text import capfirst
from unfold.admin import ModelAdmin

from inference_site.batches.models import Batch
from inference_site.common.changes import describe_changes, describe_values, in_words
from inference_site.console import pages
from inference_site.console.forms.merging import MergingForm
from inference_site.console.forms.values import changes_of


class FormAdmin(ModelAdmin):
    """A `ModelAdmin` whose forms keep others' changes and are recorded with values, and whose pages use plain words."""

    change_form_before_template = "console/parts/opened.html"
    empty_means: Mapping[str, str] = {}  # by field, where "empty" would mislead

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        """Returns the row, and locks it if a form is about to be merged with it."""
        obj = super().get_object(request, object_id, from_field)
        if obj is None or request.method != "POST" or not connection.in_atomic_block:
            return obj
        self.model._default_manager.filter(pk=obj.pk).select_for_update(no_key=True).values("pk").first()
        return super().get_object(request, object_id, from_field)

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form = super().get_form(request, *args, **kwargs)
        return type(form.__name__, (MergingForm, form), {"Meta": form.Meta})

    def construct_change_message(self, request: HttpRequest, form: Any, formsets: Any, add: bool = False) -> Any:
        if not isinstance(form, MergingForm):  # Django also calls this for a user's new password
            return "Set a new password."
        changes = changes_of(form, self.empty_means)
        return f"Added{describe_values(changes)}." if add else f"{describe_changes(changes)}."

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Shows JSON and relations in words to a user who can't change them."""
        form = context["adminform"]
        coded = (field for field in self.opts.get_fields() if field.is_relation or isinstance(field, JSONField))
        plain = {field.name: self._in_words(field) for field in coded if field.name in form.readonly_fields}
        form.readonly_fields = [*form.readonly_fields, *plain.values()]
        form.fieldsets = [
            (title, options | {"fields": [plain.get(name, name) for name in options["fields"]]})
            for title, options in form.fieldsets
        ]
        return super().render_change_form(request, context, *args, **kwargs)

    def _in_words(self, field: Any) -> Callable[[Any], str]:
        """Returns a read-only field that shows this one's value."""

        def show(obj: Any) -> str:
            value = getattr(obj, field.name)
            return in_words(list(value.all()) if field.many_to_many else value, self.empty_means.get(field.name, "-"))

        return admin.display(description=field.verbose_name)(show)

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        """Lists only what the user chose, since what goes with it is the service's own bookkeeping."""
        _, _, needed, protected = super().get_deleted_objects(objs, request)
        return [f"{capfirst(self.opts.verbose_name)}: {obj}" for obj in objs], {}, needed, protected

    def response_delete(self, request: HttpRequest, obj_display: str, obj_id: int) -> HttpResponse:
        super().response_delete(request, obj_display, obj_id)
        return self.to_list(request)

    def _get_obj_does_not_exist_redirect(self, request: HttpRequest, opts: Any, object_id: str) -> HttpResponse:
        super()._get_obj_does_not_exist_redirect(request, opts, object_id)
        return self.to_list(request)

    def to_list(self, request: HttpRequest) -> HttpResponse:
        """Redirects to the table's list, where Django would choose the dashboard."""
        name = f"{self.opts.app_label}_{self.opts.model_name}_changelist"
        return redirect(f"admin:{name if self.has_view_permission(request) else 'index'}")


class ConsoleAdmin(FormAdmin):
    """A `FormAdmin` whose list is a page of our own, and which has routes beside Django's."""

    show_add_link = False

    @abstractmethod
    def routes(self) -> list[URLPattern]:
        """Returns the routes that this admin adds to Django's."""

    @abstractmethod
    def list_page(self, request: HttpRequest) -> HttpResponse:
        """Renders the page that replaces Django's change list."""

    def form_context(self, obj: Any) -> dict[str, Any]:
        """Returns what a saved object's form shows beside its fields."""
        return {}

    def get_urls(self) -> list[URLPattern]:
        return [*self.routes(), *super().get_urls()]

    def route(self, pattern: str, view: Callable[..., Any], verb: str, method: str = "GET") -> URLPattern:
        """Returns a route that is named for its view, and needs the permission to `verb` this table."""
        app, model = self.opts.app_label, self.opts.model_name
        return pages.route(pattern, view, f"{app}_{model}_{view.__name__}", self.permission(verb), method)

    def permission(self, verb: str) -> str:
        return f"{self.opts.app_label}.{verb}_{self.opts.model_name}"

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        pages.require(self.has_view_permission(request))
        return self.list_page(request)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        context |= {"show_save_and_add_another": False, "show_save_and_continue": False}
        if context["original"]:
            context |= self.form_context(context["original"])
        return super().render_change_form(request, context, *args, **kwargs)

    def response_post_save_change(self, request: HttpRequest, obj: Any) -> HttpResponse:
        return self.to_page(obj)

    response_post_save_add = response_post_save_change

    def to_page(self, obj: Any) -> HttpResponse:
        """Redirects to the object's own page."""
        return redirect(f"admin:{self.opts.app_label}_{self.opts.model_name}_change", obj.pk)


class DependentAdmin(ConsoleAdmin):
    """A `ConsoleAdmin` for a table that has no permissions of its own. Deleting its rows counts as a change."""

    governed_by: type[Model]

    def permission(self, verb: str) -> str:
        return f"{self.governed_by._meta.app_label}.{verb}_{self.governed_by._meta.model_name}"

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm(self.permission("view")) or self.has_change_permission(request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm(self.permission("add"))

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.has_perm(self.permission("change"))

    has_delete_permission = has_change_permission


class ReadOnlyAdmin(ConsoleAdmin):
    """A `ConsoleAdmin` whose rows have a page of our own, and no form."""

    @abstractmethod
    def detail_page(self, request: HttpRequest, obj: Any) -> HttpResponse:
        """Renders the page that replaces Django's change form."""

    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    has_change_permission = has_add_permission

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        pages.require(self.has_view_permission(request))
        pk = object_id.replace("_5F", "_")  # the admin's own unquoting would also take the “_24” of an id for a “$”
        if not pk.isprintable() or (obj := self.get_object(request, pk)) is None:
            return self._get_obj_does_not_exist_redirect(request, self.opts, object_id)
        return self.detail_page(request, obj)


class BatchJobAdmin(ReadOnlyAdmin, DependentAdmin):
    """A `ReadOnlyAdmin` for jobs that run as batches, and so have the permissions of batches."""

    governed_by = Batch

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
