"""Settings for tests that run Django in their own process. Whatever the environment says, they touch no real state."""

import os

import environ

from inference_site.settings import *  # noqa: F403

SECRET_KEY = "for tests"
DATABASES = {"default": environ.Env.db_url_config(os.environ.get("TESTS_DATABASE_URL", "sqlite://:memory:"))}
STORAGES = {**STORAGES, "default": {"BACKEND": "inference_site.folder.Folder"}}  # noqa: F405
STORAGE_URL = ""
REDIS_URL = "unix:///dev/null"
MEDIA_ROOT = "/dev/null"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
