"""The file storage on an S3-compatible server. Only an installation that has one imports this."""

import secrets
from typing import Any

from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import ClientError
from django.core.files.base import ContentFile
from storages.backends.s3 import S3Storage


class Bucket(S3Storage):
    """The S3 storage of django-storages, with short timeouts, and with no need for the ListBucket permission."""

    def get_default_settings(self) -> dict[str, Any]:
        return {
            **super().get_default_settings(),
            "max_memory_size": 2**20,  # a larger file that is being read waits on disk
            "transfer_config": TransferConfig(use_threads=False),
            "client_config": Config(
                connect_timeout=3,
                read_timeout=30,
                retries={"mode": "standard", "total_max_attempts": 2},
                # Not every server that speaks S3 knows the newer checksums.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        }

    def _open(self, name: str, mode: str = "rb") -> Any:
        """Opens an object, and raises `FileNotFoundError` for a 403 that only means that it isn't there.

        S3 answers so to whoever lacks ListBucket. Bad credentials get a 403 too, but can't read a new object beside it.
        """
        try:
            return super()._open(name, mode)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] != 403:
                raise
            probe = self.save(f"{name}.probe-{secrets.token_hex(8)}", ContentFile(b""))
            try:
                self.size(probe)
            finally:
                self.delete(probe)
            raise FileNotFoundError(name) from error
