from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("registry", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="replica",
            name="ram_bytes",
            field=models.BigIntegerField(default=0, verbose_name="RAM bytes"),
        ),
    ]
