"""The routes that an operator's scripts call."""

from django.urls import path

from inference_site.automation import adapters, aliases, keys, metrics, served_models, teams, usage

urlpatterns = [
    path("api/models", served_models.Models.as_view()),
    path("api/models/check", served_models.ModelCheck.as_view()),
    path("api/models/<int:pk>", served_models.OneModel.as_view()),
    *(
        path(f"api/models/<int:pk>/{action}", served_models.ModelControl.as_view(), {"action": action})
        for action in ("start", "stop", "restart", "update")
    ),
    path("api/adapters", adapters.Adapters.as_view()),
    path("api/adapters/<int:pk>", adapters.OneAdapter.as_view()),
    path("v1/load_lora_adapter", adapters.LoadLoraAdapter.as_view()),
    path("v1/unload_lora_adapter", adapters.UnloadLoraAdapter.as_view()),
    path("api/aliases", aliases.Aliases.as_view()),
    path("api/aliases/<int:pk>", aliases.OneAlias.as_view()),
    path("api/aliases/<int:pk>/undo", aliases.AliasUndo.as_view()),
    path("api/keys", keys.Keys.as_view()),
    path("api/keys/<int:pk>", keys.OneKey.as_view()),
    path("api/keys/<int:pk>/rotate", keys.KeyRotation.as_view()),
    path("api/teams", teams.Teams.as_view()),
    path("api/teams/<int:pk>", teams.OneTeam.as_view()),
    path("api/usage", usage.Usage.as_view()),
    path("metrics", metrics.Metrics.as_view()),
]
