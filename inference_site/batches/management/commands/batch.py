"""`batch INPUT -o OUTPUT`: runs a file or a table on a service. Run again, it picks up the same batch."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any, TypeVar

from django.core.management import CommandError, CommandParser

from engine.resources import ProgressBar
from inference_site import cli
from inference_site.batches.client import ApiRefusal, BatchClient, Json, Unavailable
from inference_site.batches.management.inputs import Input, add_table_arguments, endpoint_of, opened_input
from inference_site.batches.results import line_number
from inference_site.batches.retry import latest_results
from inference_site.common.disk import digest_of
from inference_site.common.errors import ApiError

POLL_SECONDS = 1
ENDED = ("completed", "failed", "cancelled", "expired")

T = TypeVar("T")


class Command(cli.Command):
    help = "Run a JSONL file of requests, or a prompt on each row of a table, as a batch, and save the results."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("input", type=Path, help="one request a line, as for OpenAI's Batch API; or a table")
        parser.add_argument("-o", "--output", type=Path, required=True, help="gets one result a line, or the table")
        url = os.environ.get("INFERENCE_URL") or "http://127.0.0.1:8000/v1"
        parser.add_argument("--url", default=url, help="the service (default: $INFERENCE_URL, or this machine's)")
        parser.add_argument("--key", help="an API key (default: $INFERENCE_API_KEY)")
        parser.add_argument("--completion-window", default="7d", help="then it expires (default: %(default)s)")
        parser.add_argument("--again", action="store_true", help="start a new batch even if this file has one")
        parser.add_argument("--retry", action="store_true", help="run again the rows that its batch didn't answer")
        add_table_arguments(parser)

    def handle(self, *, input: Path, output: Path, url: str, key: str | None, **options: Any) -> None:
        if not (key := (key or os.environ.get("INFERENCE_API_KEY", "")).strip()):
            raise CommandError("Give an API key, with --key or in INFERENCE_API_KEY.")
        if output.resolve() == input.resolve() or output.is_dir() or not output.parent.is_dir():
            raise CommandError("--output must name a file in a folder that exists, and not the input.")
        self._client, self._window = BatchClient(url, key), options["completion_window"]
        try:
            with ExitStack() as self._cleanup:
                self._folder = Path(self._cleanup.enter_context(TemporaryDirectory()))
                given = self._cleanup.enter_context(opened_input(input, output, self._folder, options))
                if given.description:
                    self.stderr.write(given.description, style_func=str)
                chain = self._run(given, again=options["again"], retry=options["retry"])
                self._save(given, chain, output)
        except (ApiRefusal, ApiError, Unavailable) as error:
            raise CommandError(str(error)) from error
        except OSError as error:
            raise CommandError(f"{error.filename or output}: {error.strerror}.") from error
        except KeyboardInterrupt:
            raise CommandError("Stopped watching. Run this again to pick the batch up.", returncode=130) from None
        self._report(chain, given.incomplete, output)

    def _run(self, given: Input, *, again: bool, retry: bool) -> list[Json]:
        """Returns the file's batch and its retries, once they have ended. Only what it doesn't have yet is started."""
        path, digest = given.requests, digest_of(given.requests)
        first = self._client.find(digest)  # not retried: a wrong address should be an error
        if again or not first or first["status"] == "failed":
            given.check_model(self._client.model_names)
            return [self._start(path, digest, first)]
        chain = [first]
        while (later := self._client.find(_retry_digest(chain[-1]))) and later["status"] != "failed":
            chain.append(later)
        last = chain[-1]
        if retry and last["status"] in ENDED and last["error_file_id"]:
            rest = self._folder / f"{path.stem[:200]}_retry_{len(chain)}.jsonl"
            _copy_lines(path, rest, set(map(line_number, self._download(last["error_file_id"]))))
            return [*chain, self._start(rest, _retry_digest(last), later)]
        self.stderr.write(f"Picking up {last['id']}.", style_func=str)
        return [*chain[:-1], self._follow(last)]

    def _start(self, path: Path, digest: str, earlier: Json | None) -> Json:
        """Starts a batch in place of any earlier one with its digest, and returns it once it has ended."""
        endpoint = endpoint_of(path)

        def create() -> Json:
            """Creates the batch, unless an earlier try did and only its reply was lost."""
            newest = self._client.find(digest)
            if newest and newest["id"] != (earlier and earlier["id"]):
                return newest
            return self._client.create(path, digest, endpoint, self._window)

        batch = self._retrying(create)
        self.stderr.write(f"Started {batch['id']}. It carries on if this command is stopped.", style_func=str)
        return self._follow(batch)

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

    def _save(self, given: Input, chain: list[Json], output: Path) -> None:
        """Downloads the results. The output file appears whole or not at all."""
        if chain[-1]["status"] == "failed":
            raise CommandError("\n".join(problem["message"] for problem in chain[-1]["errors"]["data"]))
        ids = [*(batch["output_file_id"] for batch in chain), chain[-1]["error_file_id"]]
        results = latest_results([self._download(file_id) for file_id in ids if file_id])
        draft = output.with_name(f"{output.name}.{os.getpid()}.part")
        try:
            with draft.open("wb") as file:
                given.write_output(results, file)
            draft.replace(output)
        finally:
            draft.unlink(missing_ok=True)

    def _download(self, file_id: str) -> IO[bytes]:
        copy = self._cleanup.enter_context(TemporaryFile())  # noqa: SIM115
        try:
            self._retrying(lambda: self._client.download(file_id, copy))
        except ApiRefusal as error:
            raise ApiRefusal(f"The results can't be fetched: {error} --again starts a new batch.") from error
        return copy

    def _report(self, chain: list[Json], incomplete: int, output: Path) -> None:
        status, failed = chain[-1]["status"], chain[-1]["request_counts"]["failed"]
        answered = sum(batch["request_counts"]["completed"] for batch in chain)
        rest = "failed" if status == "completed" else "not"  # the API counts cancelled rows as failed
        summary = f"{answered} answered and {failed} {rest}, of {chain[0]['request_counts']['total']}"
        if status != "completed":
            advice = "--again starts a new one, and --retry runs the rest."
            raise CommandError(f"The batch is {status}: {summary}, in {output}. {advice}")
        self.stdout.write(f"{summary}, in {output}.")
        if incomplete > failed:
            self.stdout.write(f"{incomplete - failed} of the answers aren't whole. The last column says why.")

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


def _retry_digest(batch: Json) -> str:
    """Returns the label by which a batch's retry is found."""
    return f"retry of {batch['id']}"


def _copy_lines(source: Path, target: Path, numbers: set[int]) -> None:
    """Copies these lines of a file. Blank ones take the others' places, so that each keeps its number."""
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}
    with source.open(**text) as old, target.open("w", **text) as new:
        new.writelines(line if number in numbers else "\n" for number, line in enumerate(old, start=1))


def _done(batch: Json) -> int:
    return batch["request_counts"]["completed"] + batch["request_counts"]["failed"]
