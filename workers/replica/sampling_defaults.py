"""The operator's default sampling settings, which no engine sees, and which so can change with no reload."""

from typing import Any

from django.db.models import QuerySet

from inference_site.db.compiled import compiled
from inference_site.registry.model_settings import SAMPLING_SETTINGS
from inference_site.registry.models import ServedModel


class SamplingDefaults:
    """One model's defaults. They are read with each claim, so a change holds for every request that follows it."""

    def __init__(self, model_id: int) -> None:
        self.values: dict[str, Any] = {}
        self._model_id = model_id

    def refresh(self) -> None:
        if stored := _stored(self._model_id).first():
            pairs = zip(SAMPLING_SETTINGS, stored, strict=True)
            self.values = {name: value for name, value in pairs if value is not None}


@compiled
def _stored(model_id: int) -> QuerySet[ServedModel, tuple[Any, ...]]:
    return ServedModel.objects.filter(pk=model_id).order_by().values_list(*SAMPLING_SETTINGS)
