"""Django's settings, all from the environment. The defaults are safe, and loading them writes nothing."""

import re
from datetime import timedelta
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import environ
from django.core.exceptions import ImproperlyConfigured

from inference_site.common.datadir import DataDir

MAX_DAYS = 36_500

env = environ.Env()


def positive(name: str, default: int, limit: int = 2**31) -> int:
    """Reads an environment variable as a whole number above 0 and below `limit`."""
    value = env.str(name, "") or str(default)
    if not value.isdecimal() or not 0 < int(value) < limit:
        raise ImproperlyConfigured(f"{name} must be a whole number from 1 to {limit - 1}, not {value!r}.")
    return int(value)


def switch(name: str) -> bool:
    """Reads an environment variable that is 1, or else 0 or unset."""
    if (value := env.str(name, "")) not in ("", "0", "1"):
        raise ImproperlyConfigured(f"{name} must be 0 or 1, not {value!r}.")
    return value == "1"


def path_prefix(name: str) -> str:
    """Reads an environment variable as the start of a URL's path, such as /llm, or as empty."""
    if not re.fullmatch(r"(/[\w.~-]+)*", prefix := f"/{env.str(name, '').strip('/')}".rstrip("/"), re.ASCII):
        raise ImproperlyConfigured(f"{name} must be a path such as /llm, not {prefix!r}.")
    return prefix


def days(name: str, default: int) -> timedelta:
    """Reads an environment variable as a number of days, which may have a fraction."""
    value = env.str(name, "") or str(default)
    if not value.replace(".", "", 1).isdecimal() or not 0 < float(value) <= MAX_DAYS:
        raise ImproperlyConfigured(f"{name} must be a number of days above 0 and up to {MAX_DAYS}, not {value!r}.")
    return timedelta(days=float(value))


def url(name: str, *schemes: str) -> str:
    """Reads an environment variable as a URL with one of these schemes, or as "" if it is unset."""
    value = env.str(name, "")
    if value and not value.startswith(tuple(f"{scheme}://" for scheme in schemes)):
        raise ImproperlyConfigured(f"{name} must start with {' or '.join(f'{scheme}://' for scheme in schemes)}")
    return value


def networks(name: str) -> tuple[IPv4Network | IPv6Network, ...]:
    """Reads an environment variable as a list of IP networks."""
    try:
        return tuple(map(ip_network, env.str(name, "").replace(",", " ").split()))
    except ValueError as error:
        raise ImproperlyConfigured(f"{name} must list networks, as in 10.0.0.0/8,127.0.0.1: {error}.") from None


def origins(name: str) -> tuple[str, ...]:
    """Reads a list of origins, and returns them as browsers send them: in lower case, with no path or default port."""
    given = env.str(name, "").replace(",", " ").lower().split()
    for origin in given:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?", origin):
            raise ImproperlyConfigured(f"{name} must be * or list origins, as in https://app.example, not {origin!r}.")
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.rstrip("/")) for origin in given)


def database(database_url: str) -> dict[str, Any]:
    """Returns Django's settings for the database at this URL, or for the data folder's if it is empty."""
    given: dict[str, Any] = env.db_url_config(database_url) if database_url else {"NAME": DATA_DIR.database}
    if not database_url.startswith("postgres"):
        pragmas = "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA secure_delete=ON"
        options = {"init_command": pragmas, "transaction_mode": "IMMEDIATE", "timeout": 20}
        return {**given, "ENGINE": "inference_site.db.sqlite", "OPTIONS": options}
    return {
        **given,
        "ENGINE": "inference_site.db.postgresql",
        "DISABLE_SERVER_SIDE_CURSORS": True,  # a pooler may give each statement another session
        "OPTIONS": {
            "connect_timeout": 5,
            "tcp_user_timeout": 20_000,
            "target_session_attrs": "read-write",  # of several hosts or addresses, the primary
            "server_side_binding": True,  # the server logs a statement that fails, and this keeps prompts out of it
            **given.get("OPTIONS", {}),
        },
    }


DATA_DIR = DataDir.locate()
PUBLIC_URL = url("INFERENCE_PUBLIC_URL", "https", "http").rstrip("/")
SHARED_REDIS_URL = url("REDIS_URL", "redis", "rediss", "unix")
REDIS_URL = SHARED_REDIS_URL or f"unix://{DATA_DIR.redis_socket}"
MAX_BODY_BYTES = positive("INFERENCE_MAX_BODY_BYTES", 100 * 2**20)
MAX_TEXT_BYTES = min(positive("INFERENCE_MAX_TEXT_BYTES", 8 * 2**20), MAX_BODY_BYTES)  # of a body, without its media
MAX_MEDIA_BYTES = positive("INFERENCE_MAX_MEDIA_BYTES", 128 * 2**20)
MAX_FILE_BYTES = positive("INFERENCE_MAX_FILE_BYTES", 200 * 2**20)
MAX_BATCH_ROWS = positive("INFERENCE_MAX_BATCH_ROWS", 50_000)
RETENTION = days("INFERENCE_RETENTION_DAYS", 30)
MEDIA_NETWORKS = networks("INFERENCE_MEDIA_NETWORKS")
CORS_ORIGINS = origins("INFERENCE_CORS_ORIGINS")
FORCE_INCLUDE_USAGE = switch("INFERENCE_FORCE_INCLUDE_USAGE")
TOKENS_AS_IDS = switch("INFERENCE_TOKENS_AS_IDS")
REQUEST_METRICS = switch("INFERENCE_REQUEST_METRICS")
STORE_NO_CONTENT = switch("INFERENCE_STORE_NO_CONTENT")
ROOT_PATH = path_prefix("INFERENCE_ROOT_PATH")
MAX_QUEUE = positive("INFERENCE_MAX_QUEUE", 1000)
REPLICA_WAIT_SECONDS = positive("INFERENCE_REPLICA_WAIT_SECONDS", 60)
DRAIN_SECONDS = positive("INFERENCE_DRAIN_SECONDS", 30)
STALL_SECONDS = positive("INFERENCE_STALL_SECONDS", 300)
NODE_MEMORY_BYTES = positive("INFERENCE_NODE_MEMORY_BYTES", 2**62, 2**63)  # the RAM that a node may give to models

DEBUG = False
SECRET_KEY = env.str("INFERENCE_SECRET_KEY", "") or DATA_DIR.secret_key
ALLOWED_HOSTS = ["*"]  # nothing is granted by host name, and no link is built from one
CSRF_TRUSTED_ORIGINS = ["{0.scheme}://{0.netloc}".format(urlsplit(PUBLIC_URL))] if PUBLIC_URL else []
CSRF_COOKIE_SECURE = SESSION_COOKIE_SECURE = PUBLIC_URL.startswith("https:")
CSRF_COOKIE_NAME = "inference_csrf"  # cookies ignore ports, so Django's names would clash with other local sites
SESSION_COOKIE_NAME = "inference_session"
DATA_UPLOAD_MAX_MEMORY_SIZE = MAX_TEXT_BYTES
FILE_UPLOAD_MAX_MEMORY_SIZE = 2**18  # a larger body waits on disk
AUTH_PASSWORD_VALIDATORS = [{"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator"}]

DATABASE_URL = url("DATABASE_URL", "postgres", "postgresql", "sqlite")
# Each process queries from a few fixed threads, so lasting connections are its pool.
DATABASES = {"default": {**database(DATABASE_URL), "CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

MEDIA_ROOT = Path(env.str("INFERENCE_STORAGE_DIR", "") or DATA_DIR.storage).expanduser().resolve()
STORAGE_URL = url("INFERENCE_STORAGE_URL", "s3")
STORAGES: dict[str, dict[str, Any]] = {
    "default": {"BACKEND": "inference_site.storage.folder.Folder"},
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}
if STORAGE_URL:  # boto3 reads the endpoint and the credentials from AWS_*
    bucket, _, prefix = STORAGE_URL.removeprefix("s3://").partition("/")
    STORAGES["default"] = {
        "BACKEND": "inference_site.storage.s3.Bucket",
        "OPTIONS": {"bucket_name": bucket, "location": prefix.strip("/")},
    }
FILE_UPLOAD_PERMISSIONS = 0o600
FILE_UPLOAD_DIRECTORY_PERMISSIONS = 0o700

INSTALLED_APPS = [
    "inference_site.console",  # first, since it replaces some of the others' templates
    "unfold",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "drf_spectacular_sidecar",  # only Swagger UI's static files
    "inference_site.accounts",
    "inference_site.registry",
    "inference_site.jobs",
    "inference_site.media",
    "inference_site.files",
    "inference_site.batches",
    "inference_site.usage",
    "workers",
]
# The admin's alone: `asgi.py` runs the API without any.
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "inference_site.console.forms.once.SubmitOnce",
]
CSRF_FAILURE_VIEW = "inference_site.console.refusals.stale_login"
ROOT_URLCONF = "inference_site.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
STATIC_URL = "/static/"
WHITENOISE_USE_FINDERS = True  # straight from the installed packages, with no collectstatic
LOGIN_REDIRECT_URL = "admin:index"
TIME_ZONE = "UTC"
USE_I18N = False

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["inference_site.api.http.auth.BearerKey"],
    "DEFAULT_PERMISSION_CLASSES": [],  # authentication refuses every request that has no valid key
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "inference_site.api.http.json_responses.AnyMediaType",
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_PARSER_CLASSES": [],
    "EXCEPTION_HANDLER": "inference_site.api.http.json_responses.handle_exception",
    "UNAUTHENTICATED_USER": None,
}

UNFOLD = {
    "SITE_TITLE": "Inference",
    "SITE_HEADER": "Inference",
    "SITE_SYMBOL": "bolt",
    "SITE_URL": None,
    "SITE_FAVICONS": [{"rel": "icon", "href": f"{STATIC_URL}console/icon.svg"}],
    "SIDEBAR": {"navigation": "inference_site.console.navigation.sidebar"},
    "LOGIN": {"form": "inference_site.accounts.login.ThrottledLoginForm"},
    "STYLES": [f"{STATIC_URL}console/{name}.css" for name in ("console", "pages")],
    "SCRIPTS": [f"{STATIC_URL}console/console.js"],
}

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {
        "plain": {
            "class": "inference_site.common.logs.Formatter",
            "format": "%(asctime)s %(levelname)s %(message)s",
            "datefmt": "%Y-%m-%d %H:%M:%S",
        }
    },
    "filters": {"crashes": {"()": "django.utils.log.CallbackFilter", "callback": lambda record: record.exc_info}},
    "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["console"], "level": "WARNING"},
    "loggers": {
        "django": {"handlers": [], "level": "WARNING"},
        "django.request": {"level": "ERROR", "filters": ["crashes"]},
        "inference_site": {"level": "INFO"},
        "workers": {"level": "INFO"},
    },
}
