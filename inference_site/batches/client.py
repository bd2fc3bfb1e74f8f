"""A client of the Files and Batches APIs. It keeps no state: a batch is found again by its file's digest."""

import json
import secrets
from collections.abc import Iterable
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from itertools import chain
from pathlib import Path
from shutil import copyfileobj
from typing import IO, Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

TIMEOUT_SECONDS = 120
READ_BYTES = 2**18
DIGEST = "input_sha256"  # in a batch's metadata

Json = dict[str, Any]


class ApiRefusal(Exception):
    """The service refused a call, and would refuse it again."""


class Unavailable(Exception):
    """A call failed for a reason that may pass, so it can be tried again."""


class BatchClient:
    """Makes the `batch` command's HTTP calls. Each raises `ApiRefusal` or `Unavailable` if it fails."""

    def __init__(self, url: str, key: str) -> None:
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._key = key

    def find(self, digest: str) -> Json | None:
        """Returns the newest batch of the file with this digest, if there is one."""
        page: Json = {"has_more": True, "last_id": ""}
        while page["has_more"]:
            page = self._json(f"/batches?limit=100&after={page['last_id']}")
            for batch in page["data"]:
                if (batch["metadata"] or {}).get(DIGEST) == digest:
                    return batch
        return None

    def create(self, path: Path, digest: str, endpoint: str, window: str) -> Json:
        """Uploads a file and starts a batch of it, labelled with the file's digest."""
        fields = {"input_file_id": self._upload(path), "endpoint": endpoint, "completion_window": window}
        body = json.dumps(fields | {"metadata": {DIGEST: digest}}).encode()
        return self._json("/batches", body, {"Content-Type": "application/json"})

    def retrieve(self, batch_id: str) -> Json:
        return self._json(f"/batches/{batch_id}")

    def model_names(self) -> list[str]:
        return [model["id"] for model in self._json("/models")["data"]]

    def download(self, file_id: str, copy: IO[bytes]) -> None:
        """Replaces what `copy` holds with a file's content, and rewinds it."""
        copy.seek(0)
        copy.truncate()
        with self._open(f"/files/{file_id}/content") as response:
            with suppress(HTTPException, ConnectionError, TimeoutError):
                copyfileobj(response, copy)
            if response.length:
                raise Unavailable("a download was cut short")
        copy.seek(0)

    def _upload(self, path: Path) -> str:
        """Streams a file to the service as a multipart form, and returns its id."""
        boundary = secrets.token_hex(16)
        field = f"--{boundary}\r\nContent-Disposition: form-data; name="
        name = quote(path.name, errors="replace")
        head = f"{field}purpose\r\n\r\nbatch\r\n{field}file; filename*=UTF-8''{name}\r\n\r\n".encode()
        tail = f"\r\n--{boundary}--\r\n".encode()
        headers = {
            "Content-Type": f"multipart/form-data; boundary={boundary}",
            "Content-Length": str(len(head) + path.stat().st_size + len(tail)),
        }
        with path.open("rb") as file:
            chunks = iter(lambda: file.read(READ_BYTES), b"")
            return self._json("/files", chain([head], chunks, [tail]), headers)["id"]

    def _json(self, route: str, body: Iterable[bytes] | bytes | None = None, headers: Json | None = None) -> Json:
        with self._open(route, body, headers) as response:
            try:
                return json.load(response)
            except (OSError, HTTPException) as error:
                raise Unavailable(str(error)) from error
            except ValueError as error:
                raise ApiRefusal(f"{self._url} doesn't answer as the API does. Check --url.") from error

    def _open(
        self, route: str, body: Iterable[bytes] | bytes | None = None, headers: Json | None = None
    ) -> HTTPResponse:
        """Sends a GET, or with `body` a POST, and returns the unread response."""
        try:
            request = Request(self._url + route, body, headers or {})
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
            return urlopen(request, timeout=TIMEOUT_SECONDS)
        except HTTPError as error:
            message = f"{self._url} answered {error.code}."
            with error, suppress(ValueError, LookupError, TypeError, OSError):
                message = json.load(error)["error"]["message"]
            raise (Unavailable if error.code == 429 or error.code > 500 else ApiRefusal)(message) from error
        except (OSError, HTTPException) as error:
            raise Unavailable(f"{self._url} can't be reached: {getattr(error, 'reason', error)}") from error
        except ValueError as error:
            raise ApiRefusal("--url must begin with http:// or https://, and the key must be one line.") from error
