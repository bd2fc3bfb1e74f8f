"""Settings for tests that run Django in their own process. Whatever the environment says, they touch no real state."""

from inference_site.settings import *  # noqa: F403

SECRET_KEY = "for tests"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
REDIS_URL = "unix:///dev/null"
MEDIA_ROOT = "/dev/null"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
