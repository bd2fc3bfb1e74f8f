"""`serve`: runs the whole service on one machine. Whatever can be refused is refused before anything is changed."""

import os
from argparse import BooleanOptionalAction
from contextlib import ExitStack, closing, suppress
from typing import Any

import msgspec
from django import db
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, CommandParser
from redis import RedisError

from inference_site.jobs.messaging.broker import broker
from inference_site.registry.models import Replica, ServedModel
from inference_site.settings import origins, path_prefix
from workers.process.children import python
from workers.serve import flag_parser
from workers.serve.address import add_address_flags, listen, local_url
from workers.serve.banner import banner
from workers.serve.installation import Installation
from workers.serve.labels import add_label_flag, read_labels
from workers.serve.model_flags import flag
from workers.serve.private_redis import private_redis, redis_probe
from workers.serve.supervisor import Program, Supervisor

SWITCHES = {  # flags, most of them vLLM's, and our variables
    "enable_force_include_usage": "INFERENCE_FORCE_INCLUDE_USAGE",
    "return_tokens_as_token_ids": "INFERENCE_TOKENS_AS_IDS",
    "enable_per_request_metrics": "INFERENCE_REQUEST_METRICS",
    "store_no_content": "INFERENCE_STORE_NO_CONTENT",
}


class Command(flag_parser.Command):
    help = "Run the API, the admin and the models on this machine."

    def add_arguments(self, parser: CommandParser) -> None:
        add_address_flags(parser)
        add_label_flag(parser)
        parser.add_argument("--allowed-origins", metavar="JSON", help="a list, in place of $INFERENCE_CORS_ORIGINS")
        parser.add_argument("--root-path", metavar="PATH", help="in place of $INFERENCE_ROOT_PATH")
        parser.add_argument("--hf-token", nargs="?", const="", metavar="TOKEN", help="in place of $HF_TOKEN")
        for name, variable in SWITCHES.items():
            parser.add_argument(flag(name), action=BooleanOptionalAction, help=f"in place of ${variable}")
        Installation.add_flags(parser)

    def handle(self, *, host: str, port: int, **options: Any) -> None:
        installation = Installation(options)
        labels = [f"--label={label}" for label in read_labels(options["labels"])]
        _export_variables(options)
        with ExitStack() as stack:
            _lock_data(stack)
            listener = stack.enter_context(listen(host, port))
            redis_command = _find_redis(stack)
            installation.prepare(is_a_node=True)
            _end_replicas()

            supervisor = stack.enter_context(closing(Supervisor()))
            if redis_command:
                supervisor.start(Program("redis", redis_command, responds=redis_probe()))
            node = python("inference_site", "worker", "--name", settings.DATA_DIR.node_name, *labels)
            supervisor.start(Program("node", node, after_exit=_end_replicas))
            # Hashing a password is slow, so the node is started first, and loads the models meanwhile.
            key, password = installation.ensure_credentials()
            fd = listener.fileno()
            supervisor.start(Program("web", python("inference_site", "web", "--fd", str(fd)), fds=[fd]))

            model = next(iter(installation.models.sources), None) or ServedModel.enabled_names().first()
            url = settings.PUBLIC_URL or local_url(listener)
            print(banner(url, model, key, password, installation.listed_keys), flush=True)
            supervisor.run()
            listener.close()  # so that new clients are refused, not left waiting, while the rest drains


def _export_variables(options: dict[str, Any]) -> None:
    """Puts the flags that stand for variables into the environment, from which the children read them."""
    for name, variable in SWITCHES.items():
        if options[name] is not None:
            os.environ[variable] = str(int(options[name]))
    if options["hf_token"]:
        os.environ["HF_TOKEN"] = options["hf_token"]
    if options["root_path"] is not None:
        os.environ["INFERENCE_ROOT_PATH"] = options["root_path"]
        try:
            path_prefix("INFERENCE_ROOT_PATH")
        except ImproperlyConfigured as error:
            raise CommandError("--root-path must be a path such as /llm.") from error
    if options["allowed_origins"] is not None:
        try:
            os.environ["INFERENCE_CORS_ORIGINS"] = ",".join(
                msgspec.json.decode(options["allowed_origins"], type=list[str])
            )
            origins("INFERENCE_CORS_ORIGINS")
        except (ValueError, msgspec.DecodeError, ImproperlyConfigured) as error:
            raise CommandError('--allowed-origins must be a list such as ["https://app.example"] or ["*"].') from error


def _lock_data(stack: ExitStack) -> None:
    """Takes the data folder for this process alone, until the stack closes."""
    try:
        stack.enter_context(settings.DATA_DIR.sole_use())
    except BlockingIOError as error:
        message = f"Another serve, or a restore, is already using {settings.DATA_DIR.path}."
        raise CommandError(f"{message} Stop it, or choose another --data-dir.") from error


def _find_redis(stack: ExitStack) -> list[str] | None:
    """Returns the command that runs a private Redis, or None once the one at REDIS_URL has responded."""
    if not settings.SHARED_REDIS_URL:
        return stack.enter_context(private_redis(settings.DATA_DIR.redis_socket))
    try:
        broker().redis.ping()
    except RedisError as error:
        raise CommandError(f"Can't reach the Redis at REDIS_URL: {error}") from error
    return None


def _end_replicas() -> None:
    """Marks this node's replicas as ended. Workers die with their node, so there is no need to wait for the reaper."""
    with suppress(db.Error):
        db.close_old_connections()
        Replica.objects.filter(node=settings.DATA_DIR.node_name).end("Its node stopped.")
