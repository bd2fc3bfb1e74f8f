import django.db.models.deletion
import django.db.models.functions.comparison
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("accounts", "0004_teams"),
        ("usage", "0003_charge_stats"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="dailyusage",
            name="usage_once",
        ),
        migrations.AddField(
            model_name="charge",
            name="cost",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="charge",
            name="model_id",
            field=models.BigIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="charge",
            name="team",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="accounts.team",
            ),
        ),
        migrations.AddField(
            model_name="dailyusage",
            name="cost",
            field=models.FloatField(default=0),
        ),
        migrations.AddField(
            model_name="dailyusage",
            name="team",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="accounts.team",
            ),
        ),
        migrations.AddIndex(
            model_name="dailyusage",
            index=models.Index(fields=["team", "day"], name="usage_by_team"),
        ),
        migrations.AddConstraint(
            model_name="dailyusage",
            constraint=models.UniqueConstraint(
                models.F("key"),
                models.F("day"),
                models.F("model_name"),
                django.db.models.functions.comparison.Coalesce("team", 0),
                name="usage_once",
            ),
        ),
    ]
