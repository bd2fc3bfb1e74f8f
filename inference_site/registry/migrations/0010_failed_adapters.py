from django.db import migrations

import inference_site.fields


class Migration(migrations.Migration):
    dependencies = [("registry", "0009_split_models")]

    operations = [
        migrations.AddField(
            model_name="replica",
            name="failed_adapters",
            field=inference_site.fields.JSONText(editable=False, null=True),
        ),
    ]
