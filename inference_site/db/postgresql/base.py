"""Django's PostgreSQL backend, made to work through a pooler and to leave a server that has become read-only."""

import psycopg
from django.db.backends.postgresql import base


class DatabaseWrapper(base.DatabaseWrapper):
    """A PostgreSQL connection that limits idle transactions, and is usable only while it can write."""

    def set_autocommit(self, autocommit: bool, force_begin_transaction_with_broken_autocommit: bool = False) -> None:
        """Begins each transaction with a limit on its idle time, so that a frozen machine lets go of its locks.

        PgBouncer refuses such a setting at connection, and would pass a session's on to other clients.
        """
        super().set_autocommit(autocommit, force_begin_transaction_with_broken_autocommit)
        if not autocommit:
            with self.wrap_database_errors:
                self.connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")

    def is_usable(self) -> bool:
        """Tells whether the connection can write. Django replaces one that can't, and so finds the new primary."""
        try:
            return self.connection.execute("SHOW transaction_read_only").fetchone() == ("off",)
        except psycopg.Error:
            return False
