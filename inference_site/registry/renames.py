"""Makes whatever refers to a served name follow it to a new one: keys, aliases and usage."""

from django.db import models
from msgspec.structs import replace

from inference_site.accounts.models import ApiKey
from inference_site.registry.aliases import MAX_NAME_LENGTH, POINTERS, Alias


class Rename(models.Model):
    """One change of a model's name. The ledger moves the usage, and that of requests which end later, by these rows."""

    model_id = models.BigIntegerField()  # no foreign key, since usage outlives its model
    old = models.CharField(max_length=MAX_NAME_LENGTH)
    new = models.CharField(max_length=MAX_NAME_LENGTH)
    settled = models.BooleanField(default=False)  # whether the usage has been moved

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.old} to {self.new}"


def follow_rename(model_id: int, old: str, new: str) -> None:
    """Points keys and aliases at a model's new name. Call it in the transaction that renames the model."""
    Rename.objects.create(model_id=model_id, old=old, new=new)
    ApiKey.rename_allowed(old, new)
    for alias in Alias.objects.select_for_update():
        changes: dict[str, object] = {field: new for field in POINTERS if getattr(alias, field) == old}
        if earlier := {field: new for field in POINTERS if getattr(alias.previous, field, None) == old}:
            changes["previous"] = replace(alias.previous, **earlier)
        Alias.objects.filter(pk=alias.pk).update(**changes)
