from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("registry", "0008_adapters")]

    operations = [
        migrations.AlterField(model_name=name, name="gpu", field=models.TextField(blank=True, verbose_name="GPU"))
        for name in ("placement", "replica")
    ]
