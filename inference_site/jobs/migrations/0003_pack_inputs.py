"""Rewrites each request's inputs with its settings once, compressed. If it is interrupted, it carries on."""

import zlib
from typing import Any

import msgspec
from django.db import migrations, transaction

ROWS = 500  # in one transaction


class Input(msgspec.Struct):
    prompt: msgspec.Raw
    params: msgspec.Raw


class Own(msgspec.Struct):
    seed: int | None = None
    max_tokens: int | None = None


def pack(apps: Any, schema_editor: Any) -> None:
    table = schema_editor.quote_name(apps.get_model("jobs", "Request")._meta.db_table)
    last = ""
    while True:
        with transaction.atomic(), schema_editor.connection.cursor() as cursor:
            cursor.execute(
                f"SELECT id FROM {table} WHERE id > %s AND inputs IS NOT NULL ORDER BY id LIMIT {ROWS}", [last]
            )
            if not (ids := [pk for (pk,) in cursor.fetchall()]):
                return
            for last in ids:  # one at a time, since one can be hundreds of megabytes
                cursor.execute(f"SELECT inputs FROM {table} WHERE id = %s", [last])
                packed = _packed(cursor.fetchone()[0])
                cursor.execute(f"UPDATE {table} SET packed_inputs = %s, inputs = NULL WHERE id = %s", [packed, last])


def _packed(text: str) -> bytes | None:
    if not (inputs := msgspec.json.decode(text, type=list[Input])):
        return None
    prompts = [(item.prompt, *msgspec.structs.astuple(msgspec.json.decode(item.params, type=Own))) for item in inputs]
    return zlib.compress(msgspec.json.encode({"params": inputs[0].params, "prompts": prompts}), 3)


class Migration(migrations.Migration):
    atomic = False
    dependencies = [("jobs", "0002_fingerprint_and_reservation")]
    operations = [migrations.RunPython(pack)]
