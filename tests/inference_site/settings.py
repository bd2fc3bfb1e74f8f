"""Settings for tests that run Django in their own process. Whatever the environment says, they touch no real state."""

import os

import environ
from django.conf import global_settings

from inference_site.settings import *  # noqa: F403

SECRET_KEY = "for tests"
DATABASES = {"default": environ.Env.db_url_config(os.environ.get("TESTS_DATABASE_URL", "sqlite://:memory:"))}
STORAGES = {**global_settings.STORAGES}
REDIS_URL = "unix:///dev/null"
MEDIA_ROOT = "/dev/null"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
