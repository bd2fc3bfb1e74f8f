from django.db import migrations

import inference_site.jobs.inputs


class Migration(migrations.Migration):
    dependencies = [("jobs", "0003_pack_inputs")]

    operations = [
        migrations.RemoveField("request", "inputs"),
        migrations.RenameField("request", "packed_inputs", "inputs"),
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    "request", "inputs", inference_site.jobs.inputs.InputsField(editable=False, null=True)
                )
            ]
        ),
    ]
