"""Takes out of a backup's database the content that is held only until it is delivered.

It is plain SQL, since the database may be of an earlier release. What the service would have resumed with that content
is ended in the backup, and says so.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from django.conf import settings

LEFT_OUT = [{"code": "content_not_stored", "message": "Its key stores no content, so the backup didn't have its rows."}]
CONTENT = ("body", "spec", "inputs", "output", "pooled", "ignored_fields", "error")
NOW = "strftime('%Y-%m-%d %H:%M:%S', 'now')"
UNFINISHED = "finished_at IS NULL"


def remove_withheld(snapshot: Path) -> None:
    """Erases the requests that have `store` false, and the batches and files of keys that store no content."""
    with closing(sqlite3.connect(snapshot)) as database, database:
        database.execute("PRAGMA secure_delete=ON")
        withheld = "batch_id IS NULL"  # an ordinary batch's files have the text of such rows anyway
        if "store" in _columns(database, "batches_batch"):
            withheld += " OR batch_id IN (SELECT id FROM batches_batch WHERE NOT store)"
            database.execute(
                f"UPDATE batches_batch SET status = 'failed', errors = ?, source_id = NULL, finished_at = {NOW} "
                f"WHERE NOT store AND {UNFINISHED}",
                [json.dumps(LEFT_OUT)],
            )
            unread = "id NOT IN (SELECT source_id FROM batches_batch WHERE source_id IS NOT NULL)"
            database.execute(f"DELETE FROM files_file WHERE NOT store AND {unread}")
            database.execute(
                "DELETE FROM media_link WHERE request_id IS NULL "  # its request is about to be stored
                "AND key_id IN (SELECT id FROM accounts_apikey WHERE store_no_content OR ?)",
                [settings.STORE_NO_CONTENT],
            )
        _erase_requests(database, f"NOT store AND NOT erased AND ({withheld})")


def _erase_requests(database: sqlite3.Connection, chosen: str) -> None:
    """Erases the chosen requests, and forgets the media that no other request has."""
    database.execute(
        "DELETE FROM media_link WHERE request_id IS NULL AND held_until IS NULL "
        f"OR request_id IN (SELECT id FROM jobs_request WHERE has_media AND {chosen})"
    )
    database.execute("DELETE FROM media_mediafile WHERE id NOT IN (SELECT file_id FROM media_link)")
    emptied = ", ".join(f"{name} = NULL" for name in CONTENT if name in _columns(database, "jobs_request"))
    database.execute(
        f"UPDATE jobs_request SET {emptied}, erased = 1, finished_at = COALESCE(finished_at, {NOW}), "
        f"status = CASE WHEN {UNFINISHED} THEN 'cancelled' ELSE status END WHERE {chosen}"
    )


def _columns(database: sqlite3.Connection, table: str) -> set[str]:
    return {name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", [table])}
