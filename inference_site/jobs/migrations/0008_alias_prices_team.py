import django.db.models.deletion
from django.db import migrations, models

import inference_site.fields


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0004_teams"),
        ("jobs", "0007_pooled"),
    ]

    operations = [
        migrations.AddField(
            model_name="request",
            name="alias",
            field=models.CharField(max_length=1024, null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="prices",
            field=inference_site.fields.JSONText(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="request",
            name="team",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="accounts.team",
            ),
        ),
    ]
