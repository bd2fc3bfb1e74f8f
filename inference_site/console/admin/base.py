"""The base of the console's admin classes."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from unfold.admin import ModelAdmin

from inference_site.console import pages


class ConsoleAdmin(ModelAdmin):
    """A `ModelAdmin` whose list is a page of our own, and which has routes beside Django's."""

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
        return pages.route(pattern, view, f"{app}_{model}_{view.__name__}", f"{app}.{verb}_{model}", method)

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
