"""The console's own tables."""

from django.db import models
from django.utils import timezone

from inference_site.accounts.models import ApiKey
from inference_site.batches.models import Batch
from inference_site.fields import JSONText
from inference_site.files.models import File
from inference_site.tables.job import Question
from inference_site.tables.layout import Layout


class Submission(models.Model):
    """A form that is being handled, or that has changed something."""

    digest = models.CharField(primary_key=True, max_length=64)
    location = models.TextField(blank=True)  # where a repeat leads; empty until it has been handled
    at = models.DateTimeField(default=timezone.now, db_index=True)

    class Meta:
        default_permissions = ()


class Spreadsheet(models.Model):
    """An uploaded table and the question about its rows. It is a draft until it has a batch, and goes with its file."""

    file = models.ForeignKey(File, models.CASCADE, related_name="spreadsheets")
    layout = JSONText(Layout)
    question = JSONText(Question)  # the last that was previewed or run
    preview = models.ForeignKey(Batch, models.SET_NULL, null=True, related_name="+")
    batch = models.ForeignKey(Batch, models.CASCADE, null=True, related_name="+")  # its first try

    store = True  # a key that stores no content can't have one

    class Meta:
        default_permissions = ()  # those for batches cover it

    def __str__(self) -> str:
        return self.file.filename

    @property
    def key(self) -> ApiKey:
        return self.file.key


class TrialBatch(Batch):
    """A batch that is a trial, so that trials have pages of their own."""

    class Meta:
        proxy = True
        verbose_name = "trial"
        default_permissions = ()

    def __str__(self) -> str:
        return f"Trial of {self.trial.candidate}"
