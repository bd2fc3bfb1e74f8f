from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("jobs", "0003_convert_rows")]
    operations = [
        migrations.RemoveField("request", "inputs"),
        migrations.RenameField("request", "new_inputs", "inputs"),
    ]
