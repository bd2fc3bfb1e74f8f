from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("accounts", "0005_rotation_and_no_content")]

    operations = [
        migrations.AddField(
            model_name="apikey", name="rotates_others", field=models.BooleanField(default=True, editable=False)
        ),
    ]
