import json
from html.parser import HTMLParser

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group, User
from django.test import Client

from inference_site.accounts.roles import ensure_roles

REQUESTS = "/admin/jobs/request/"


@pytest.fixture
def member(db):
    """Gives the client of a new user who has these roles."""

    def log_in(*roles):
        ensure_roles()
        client, user = Client(), User.objects.create_user("-".join(["user", *roles]), is_staff=True)
        user.groups.set(Group.objects.get(name=role) for role in roles)
        client.force_login(user)
        return client

    return log_in


class Page(HTMLParser):
    """A page's links, and what a browser would send for each of its forms, by id."""

    def __init__(self, response):
        super().__init__()
        self.links, self.forms, self._form, self._open = set(), {}, {}, None
        self.feed(response.text)

    def handle_starttag(self, tag, attrs):
        given = dict(attrs)
        if tag == "a" and "href" in given:
            self.links.add(given["href"])
        elif tag == "form":
            self._form = self.forms[given.get("id")] = {}
        elif tag == "input" and "name" in given and (given.get("type") != "checkbox" or "checked" in given):
            self._form.setdefault(given["name"], []).append(given.get("value", "on" * ("checked" in given)))
        elif tag in ("select", "textarea"):
            self._open = given.get("name")
            self._form[self._open] = []
        elif tag == "option" and "selected" in given:
            self._form[self._open].append(given["value"])

    def handle_data(self, data):
        if self.lasttag == "textarea" and self._open:
            self._form[self._open] = [data.removeprefix("\n").replace("\n", "\r\n")]

    def handle_endtag(self, tag):
        self._open = None if tag == "textarea" else self._open


def opened(client, path, form_id=None):
    """Opens a page, and gives what its main form, or the named one, would send."""
    forms = Page(client.get(path)).forms
    return forms[form_id or next(name for name in forms if name and name.endswith("_form"))]


@async_to_sync
async def streamed(response):
    return b"".join([chunk async for chunk in response.streaming_content])


def exported(client, **query):
    return [json.loads(line) for line in streamed(client.get(f"{REQUESTS}export/", query)).splitlines()]
