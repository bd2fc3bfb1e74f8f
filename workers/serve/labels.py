"""The flag `--label`, which `worker` and `serve` share."""

from django.core.management import CommandError, CommandParser

from inference_site.registry.nodes import check_labels


def add_label_flag(parser: CommandParser) -> None:
    text = "a label of this node, which a model's node_labels can ask for; may be repeated"
    parser.add_argument("--label", action="append", default=[], dest="labels", metavar="LABEL", help=text)


def read_labels(given: list[str]) -> list[str]:
    """Returns the labels of the flags, each of which may list several with commas between."""
    try:
        return check_labels([label.strip() for listed in given for label in listed.split(",")])
    except ValueError as error:
        raise CommandError(f"--label: {error}") from error
