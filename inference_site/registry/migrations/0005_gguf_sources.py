from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("registry", "0004_other_names")]

    operations = [
        migrations.AlterField(
            model_name="servedmodel",
            name="source",
            field=models.CharField(
                help_text="A Hugging Face id, as in Qwen/Qwen3-0.6B or Qwen/Qwen3-4B-GGUF:Q4_K_M, or a folder or a GGUF file on the nodes.",
                max_length=1024,
                verbose_name="hub id or folder",
            ),
        ),
    ]
