from django.db import migrations, models

BY_ALIAS = models.Q(alias__isnull=False)
LISTED_CHATS = models.Q(kind="chat", status="completed", store=True, batch=None)
INDEXES = [
    models.Index(name="chat_by_alias", fields=["key", "alias", "created_at", "id"], condition=LISTED_CHATS & BY_ALIAS),
    models.Index(name="request_by_alias", fields=["alias", "created_at"], condition=BY_ALIAS),
    models.Index(
        name="request_by_route", fields=["status", "model", "alias", "model_name", "on_fallback"], condition=BY_ALIAS
    ),
]


class Migration(migrations.Migration):
    dependencies = [("jobs", "0011_adapters")]

    operations = [
        migrations.AddField("request", "on_fallback", models.BooleanField(null=True)),
        migrations.RemoveIndex("request", "request_by_alias"),
        *(migrations.AddIndex("request", index) for index in INDEXES),
    ]
