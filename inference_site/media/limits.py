"""The limits on one request's pictures and clips, whether they come inline, by reference or by URL."""

from django.conf import settings

from engine.types import BadMedia

MAX_PARTS = 256
MAX_URL_LENGTH = 8192  # of a URL that is to be fetched
FETCH_SECONDS = 60  # for all of a request's URLs together


class MediaBudget:
    """Counts a request's media bytes against `MAX_MEDIA_BYTES`. A file that is given twice counts twice."""

    def __init__(self) -> None:
        self.left: int = settings.MAX_MEDIA_BYTES

    def spend(self, size: int) -> None:
        """Counts one file, and raises `BadMedia` if it takes the request past the limit."""
        self.left -= size
        if self.left < 0:
            raise BadMedia(f"takes this request's media past the limit of {settings.MAX_MEDIA_BYTES} bytes.")
