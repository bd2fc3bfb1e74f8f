"""`batch INPUT -o OUTPUT`: runs a file on a service and saves its results. Run again, it picks up the same batch."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from django.conf import settings
from django.core.management import CommandError, CommandParser

from engine.resources import ProgressBar
from inference_site import cli
from inference_site.batches.client import ApiRefusal, BatchClient, Json, Unavailable
from inference_site.batches.lines import Line, main_endpoint, read_lines
from inference_site.common.disk import digest_of
from inference_site.protocols.table import ENDPOINTS

POLL_SECONDS = 1
ENDED = ("completed", "failed", "cancelled", "expired")

T = TypeVar("T")


class Command(cli.Command):
    help = "Run a JSONL file of requests as a batch, and save a result for each."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("input", type=Path, help="one request a line, as for OpenAI's Batch API")
        parser.add_argument("-o", "--output", type=Path, required=True, help="gets one result a line, in that order")
        url = os.environ.get("INFERENCE_URL") or "http://127.0.0.1:8000/v1"
        parser.add_argument("--url", default=url, help="the service (default: $INFERENCE_URL, or this machine's)")
        parser.add_argument("--key", help="an API key (default: $INFERENCE_API_KEY)")
        parser.add_argument("--completion-window", default="7d", help="then it expires (default: %(default)s)")
        parser.add_argument("--again", action="store_true", help="start a new batch even if this file has one")

    def handle(self, *, input: Path, output: Path, url: str, key: str | None, **options: Any) -> None:
        if not (key := (key or os.environ.get("INFERENCE_API_KEY", "")).strip()):
            raise CommandError("Give an API key, with --key or in INFERENCE_API_KEY.")
        if output.resolve() == input.resolve() or output.is_dir() or not output.parent.is_dir():
            raise CommandError("--output must name a file in a folder that exists, and not the input.")
        self._client = BatchClient(url, key)
        try:
            batch = self._follow(self._begin(input, options["completion_window"], again=options["again"]))
            if batch["status"] == "failed":
                raise CommandError("\n".join(problem["message"] for problem in batch["errors"]["data"]))
            self._retrying(lambda: self._save(batch, output))
        except (ApiRefusal, Unavailable) as error:
            raise CommandError(str(error)) from error
        except OSError as error:
            raise CommandError(f"{error.filename or output}: {error.strerror}.") from error
        except KeyboardInterrupt:
            raise CommandError("Stopped watching. Run this again to pick the batch up.", returncode=130) from None
        rest = "failed" if batch["status"] == "completed" else "not"  # the API counts cancelled rows as failed
        summary = "{completed} answered and {failed} {rest}, of {total}".format(**batch["request_counts"], rest=rest)
        if batch["status"] != "completed":
            raise CommandError(f"The batch is {batch['status']}: {summary}, in {output}. --again starts a new one.")
        self.stdout.write(f"{summary}, in {output}.")

    def _begin(self, path: Path, window: str, *, again: bool) -> Json:
        """Returns the batch that this file already has, or else starts one."""
        endpoint, digest = _endpoint(path), digest_of(path)
        earlier = self._client.find(digest)  # not retried: a wrong address should be an error
        if earlier and not again and earlier["status"] != "failed":
            self.stderr.write(f"Picking up {earlier['id']}.", style_func=str)
            return earlier

        def create() -> Json:
            """Creates the batch, unless an earlier try did and only its reply was lost."""
            newest = self._client.find(digest)
            if newest and newest["id"] != (earlier and earlier["id"]):
                return newest
            return self._client.create(path, digest, endpoint, window)

        batch = self._retrying(create)
        self.stderr.write(f"Started {batch['id']}. It carries on if this command is stopped.", style_func=str)
        return batch

    def _follow(self, batch: Json) -> Json:
        """Shows a batch's progress until it ends, and returns it as it is then."""
        batch_id = batch["id"]
        with ProgressBar(unit="row", initial=_done(batch), dynamic_ncols=True) as bar:
            while True:
                bar.total = batch["request_counts"]["total"]
                bar.update(_done(batch) - bar.n)
                bar.set_description_str(batch["status"].replace("_", " "), refresh=False)
                bar.set_postfix_str(f"{batch['request_counts']['failed']} failed")
                if batch["status"] in ENDED:
                    return batch
                time.sleep(POLL_SECONDS)
                batch = self._retrying(lambda: self._client.retrieve(batch_id))

    def _save(self, batch: Json, output: Path) -> None:
        """Downloads the results. The output file appears whole or not at all."""
        draft = output.with_name(f"{output.name}.{os.getpid()}.part")
        try:
            with draft.open("wb") as file:
                self._client.save_results(batch, file)
            draft.replace(output)
        except ApiRefusal as error:
            raise ApiRefusal(f"The results can't be fetched: {error} --again starts a new batch.") from error
        finally:
            draft.unlink(missing_ok=True)

    def _retrying(self, action: Callable[[], T]) -> T:
        """Calls `action` again for as long as the service is unavailable, as it is during a restart."""
        last_error = None
        while True:
            try:
                return action()
            except Unavailable as error:
                if last_error != str(error):
                    self.stderr.write(f"\nWaiting for the service: {(last_error := str(error))}", style_func=str)
                time.sleep(2 * POLL_SECONDS)


def _endpoint(path: Path) -> str:
    """Returns the file's endpoint, or fails if its first line is bad. The service checks the other lines."""
    if not path.is_file():
        raise CommandError(f"{path} isn't a file.")
    if path.stat().st_size > settings.MAX_FILE_BYTES:  # the service would hang up in the middle of the upload
        raise CommandError(f"{path} is over INFERENCE_MAX_FILE_BYTES, {settings.MAX_FILE_BYTES}. Split it.")
    with path.open("rb") as file:
        first = next(read_lines(file, tuple(ENDPOINTS)))
    if not isinstance(first, Line):
        raise CommandError(first.message)
    with path.open("rb") as file:
        return main_endpoint(file, tuple(ENDPOINTS)) or first.url


def _done(batch: Json) -> int:
    return batch["request_counts"]["completed"] + batch["request_counts"]["failed"]
