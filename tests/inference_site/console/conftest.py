import json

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


@async_to_sync
async def streamed(response):
    return b"".join([chunk async for chunk in response.streaming_content])


def exported(client, **query):
    return [json.loads(line) for line in streamed(client.get(f"{REQUESTS}export/", query)).splitlines()]
