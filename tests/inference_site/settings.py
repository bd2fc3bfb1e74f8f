"""Settings for tests that run Django in their own process. Whatever the environment says, they touch no real state."""

import os

from inference_site.settings import *  # noqa: F403
from inference_site.settings import STORAGES, database

SECRET_KEY = "for tests"
DATABASES = {"default": database(os.environ.get("TESTS_DATABASE_URL", "sqlite://:memory:"))}
if "TESTS_DATABASE_URL" not in os.environ:  # or parallel runs would take our backend for a server's, and name a file
    DATABASES["default"]["TEST"] = {"NAME": ":memory:"}
STORAGES = {**STORAGES, "default": {"BACKEND": "inference_site.storage.folder.Folder"}}
STORAGE_URL = ""
REDIS_URL = "unix:///dev/null"
MEDIA_ROOT = "/dev/null"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
