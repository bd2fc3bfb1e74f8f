"""Compiles the SQL of a query once, for the queries that every request makes.

Building a queryset and compiling it takes Django several times as long as the database takes to run it.
"""

from collections.abc import Callable, Sequence
from datetime import date, datetime
from functools import cache, partial
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections, models, transaction
from django.db.models.query import FlatValuesListIterable, ModelIterable
from django.db.models.sql import UpdateQuery

T = TypeVar("T")

Build = Callable[..., "models.QuerySet[Any, Any]"]


class Parameter(models.Expression):
    """Stands for the argument at `position`, in a queryset and then among the compiled parameters."""

    def __init__(self, position: int) -> None:
        super().__init__(models.Field())
        self.position = position

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, tuple[Any, ...]]:
        return "%s", (self,)


class Statement(NamedTuple):
    """SQL with its parameters, of which some are constants."""

    sql: str
    params: Sequence[Any]

    def values(self, arguments: Sequence[Any]) -> list[Any]:
        return [arguments[one.position] if type(one) is Parameter else one for one in self.params]


class Query(Generic[T]):
    """A compiled query with its arguments. Its methods do what a queryset's do."""

    def __init__(self, build: Build, arguments: Sequence[Any]) -> None:
        assert None not in arguments, "SQL compares with NULL in another way"
        self._build, self._count = build, len(arguments)
        self._connection = connections[DEFAULT_DB_ALIAS]
        self._arguments = [_adapt(one, self._connection.ops) for one in arguments]

    def all(self, limit: int | None = None) -> list[T]:
        """Returns model instances, or what `values_list` would. Related rows and annotations need the latter."""
        statement, converters, make = _select(self._build, self._count, self._connection.vendor)
        with self._connection.cursor() as cursor:
            sql = statement.sql if limit is None else f"{statement.sql} LIMIT {limit:d}"
            cursor.execute(sql, statement.values(self._arguments))
            rows = [list(row) for row in cursor.fetchall()]
        for row in rows:
            for position, convert, column in converters:
                row[position] = convert(row[position], column, self._connection)
        return [make(row) for row in rows]

    def first(self) -> T | None:
        return next(iter(self.all(1)), None)

    def update(self, **changes: Any) -> int:
        """Sets fields to plain values, and returns how many rows matched."""
        statement, fields = _update(self._build, self._count, tuple(changes), self._connection.vendor)
        values = [field.get_db_prep_save(changes[name], self._connection) for name, field in fields.items()]
        with transaction.mark_for_rollback_on_error(), self._connection.cursor() as cursor:
            cursor.execute(statement.sql, statement.values([*self._arguments, *values]))
            return cursor.rowcount


def compiled(build: Callable[..., "models.QuerySet[Any, T]"]) -> Callable[..., Query[T]]:
    """Decorates a function that returns a queryset, so that it is only called to compile the SQL.

    It gets placeholders for its arguments, and may only compare fields with them. Each is text, a number, a date or a
    time. Whatever can change between two runs must be an argument, and that includes the present time.
    """
    return lambda *arguments: Query(build, arguments)


def insert(row: models.Model) -> None:
    """Stores a new row as `save` would, but sends no signal, and doesn't read back an id that the database chose."""
    connection = connections[DEFAULT_DB_ALIAS]
    sql, fields = _insert(type(row), connection.vendor)
    values = [field.get_db_prep_save(field.pre_save(row, True), connection) for field in fields]
    with transaction.mark_for_rollback_on_error(), connection.cursor() as cursor:
        cursor.execute(sql, values)
    row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS


def _adapt(value: Any, operations: Any) -> Any:
    if isinstance(value, datetime):
        return operations.adapt_datetimefield_value(value)
    return operations.adapt_datefield_value(value) if isinstance(value, date) else value


def _queryset(build: Build, count: int) -> Any:
    one, again = (build(*map(Parameter, range(count))) for _ in range(2))
    assert one.query.sql_with_params() == again.query.sql_with_params(), f"{build} has a value that changes"
    return one


@cache  # as the next two, by the code's own functions and fields, which bounds it
def _select(build: Build, count: int, vendor: str) -> tuple[Statement, list[Any], Callable[[list[Any]], Any]]:
    """Returns the SELECT, the converters of its columns, and the function that makes a result of a converted row."""
    queryset = _queryset(build, count)
    compiler = queryset.query.get_compiler(DEFAULT_DB_ALIAS)
    statement = Statement(*compiler.as_sql())
    columns = [column for column, *_ in compiler.select]
    found = compiler.get_converters(columns).items()
    converters = [(position, convert, column) for position, (several, column) in found for convert in several]
    if queryset._iterable_class is not ModelIterable:
        return statement, converters, itemgetter(0) if queryset._iterable_class is FlatValuesListIterable else tuple
    names = [column.target.attname for column in columns]
    return statement, converters, partial(queryset.model.from_db, DEFAULT_DB_ALIAS, names)


@cache
def _update(build: Build, count: int, names: tuple[str, ...], vendor: str) -> tuple[Statement, dict[str, Any]]:
    """Returns the UPDATE, whose values follow the query's own arguments, and the fields that it sets."""
    query = _queryset(build, count).query.chain(UpdateQuery)
    query.add_update_values({name: Parameter(position) for position, name in enumerate(names, start=count)})
    statement = Statement(*query.get_compiler(DEFAULT_DB_ALIAS).as_sql())
    return statement, {name: query.get_meta().get_field(name) for name in names}


@cache
def _insert(model: type[models.Model], vendor: str) -> tuple[str, list[Any]]:
    """Returns the INSERT, and the fields that it sets."""
    quote = connections[DEFAULT_DB_ALIAS].ops.quote_name
    fields = [field for field in model._meta.concrete_fields if field is not model._meta.auto_field]
    columns, marks = ", ".join(quote(str(field.column)) for field in fields), ", ".join(["%s"] * len(fields))
    return f"INSERT INTO {quote(model._meta.db_table)} ({columns}) VALUES ({marks})", fields
