"""The console's pages for users and their roles. Whoever is added here can log in to the console."""

from typing import Any

from django.contrib import admin
from django.contrib.auth import admin as auth_admin
from django.contrib.auth.models import Group, Permission, User
from django.db.models import Q
from django.http import HttpRequest
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.utils.html import format_html
from unfold.forms import AdminPasswordChangeForm, UserChangeForm, UserCreationForm
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget

from inference_site.accounts import roles
from inference_site.accounts.models import ApiKey
from inference_site.batches.revocation import cancel_revoked_work, describe_unfinished
from inference_site.console.admin.base import FormAdmin

ROLES = (
    "A viewer sees everything but prompts and answers. An operator also manages models, keys and batches, and has the "
    "playground. A prompt reader sees other people's prompts and answers."
)

admin.site.unregister([User, Group])
Group._meta.verbose_name, Group._meta.verbose_name_plural = "role", "roles"  # the console's one word for them


class UserForm(UserChangeForm):
    """A user's form, which says what deactivating them would cancel, and protects the last administrator."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if field := self.fields.get("is_active"):
            key = ApiKey.objects.filter(owner=self.instance).first()
            work = (key and describe_unfinished(key)) or "nothing at present"
            field.help_text = f"An inactive user can't log in, and their unfinished work is cancelled: {work}."

    def clean(self) -> dict[str, Any]:
        if not (self.cleaned_data["is_superuser"] and self.cleaned_data["is_active"]):
            roles.refuse_last_administrator(self.instance)
        return super().clean()


class PasswordForm(AdminPasswordChangeForm):
    """Django's form for setting a password, without its option to take the password away."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields.pop("usable_password", None)  # a password is the only way to log in


@admin.register(User)
class UserAdmin(auth_admin.UserAdmin, FormAdmin):
    """Django's admin for users, reduced to names, passwords and roles."""

    form = UserForm
    add_form = UserCreationForm
    change_password_form = PasswordForm
    list_display = ["username", "roles", "is_active", "last_login"]
    list_filter = []
    filter_horizontal = []
    readonly_fields = ["password_link"]
    add_fieldsets = [(None, {"fields": ["username", "password1", "password2", "groups"]})]
    fieldsets = [(None, {"fields": ["username", "groups", "is_superuser", "is_active"]})]
    empty_means = {"groups": "none"}

    def get_fieldsets(self, request: HttpRequest, obj: User | None = None) -> Any:
        if not (obj and self.has_change_permission(request, obj)):
            return super().get_fieldsets(request, obj)
        return [(None, {"fields": ["username", "password_link", "groups", "is_superuser", "is_active"]})]

    def get_queryset(self, request: HttpRequest) -> Any:
        return super().get_queryset(request).filter(is_staff=True).prefetch_related("groups")

    def has_delete_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        return False  # their changes would leave the history, so they are made inactive instead

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name == "groups":
            return db_field.formfield(label="Roles", help_text=ROLES, widget=UnfoldAdminCheckboxSelectMultipleWidget)
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def save_model(self, request: HttpRequest, obj: User, form: Any, change: bool) -> None:
        obj.is_staff = True
        super().save_model(request, obj, form, change)
        cancel_revoked_work()

    @admin.display(description="Password")
    def password_link(self, user: User) -> str:
        url = reverse("admin:auth_user_password_change", args=[user.pk])
        return format_html('<a class="c-link" href="{}">Set a new password</a>', url)

    @admin.display(description="Roles")
    def roles(self, user: User) -> str:
        return "Administrator" if user.is_superuser else ", ".join(group.name for group in user.groups.all())


@admin.register(Group)
class GroupAdmin(auth_admin.GroupAdmin, FormAdmin):
    """Django's admin for groups, which the console calls roles. It offers only the permissions that we use."""

    actions = None
    filter_horizontal = []
    search_fields = []
    empty_means = {"permissions": "none"}

    def get_deleted_objects(self, objs: Any, request: HttpRequest) -> Any:
        listed, *rest = super().get_deleted_objects(objs, request)
        users = User.objects.filter(groups__in=objs).count()
        return [*listed, [f"{users:,} user{pluralize(users)} will no longer have it."]], *rest

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if db_field.name != "permissions":
            return super().formfield_for_dbfield(db_field, request, **kwargs)
        used = Q(codename__in=set().union(*roles.ROLES.values())) | Q(content_type__model__in=("user", "group"))
        field = db_field.formfield(
            queryset=Permission.objects.filter(used), widget=UnfoldAdminCheckboxSelectMultipleWidget
        )
        field.label_from_instance = lambda permission: permission.name.replace("group", "role")
        return field
