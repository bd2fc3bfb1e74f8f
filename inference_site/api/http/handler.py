"""Django's ASGI handler, less the changes of thread that the API can do without. Each costs as much as a query."""

import asyncio
from functools import partial
from typing import IO, Any

from asgiref.sync import iscoroutinefunction
from django.core.exceptions import RequestAborted
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.exception import convert_exception_to_response

from inference_site.common.errors import NO_STORAGE, ApiError
from inference_site.common.threads import on_database_thread


class ApiHandler(ASGIHandler):
    """Runs the API's views with no middleware, and sends no `request_started` signal.

    That signal would drop a database connection that has died. `on_database_thread` does so instead. Blocking views
    and an `AsyncView` begin with it, and any other coroutine must make its first query with it.
    """

    def load_middleware(self, is_async: bool = False) -> None:
        self._view_middleware = self._template_response_middleware = self._exception_middleware = ()
        self._middleware_chain = convert_exception_to_response(self._get_response_async)  # type: ignore[attr-defined]

    def make_view_atomic(self, view: Any) -> Any:
        """Runs a blocking view on its thread. Django wraps every view with this, and ours need no transaction."""
        return view if iscoroutinefunction(view) else partial(on_database_thread, view)

    async def handle(self, scope: Any, receive: Any, send: Any) -> None:
        """Reads the body, runs the view and sends its response. A client that hangs up cancels all three."""
        response = None
        try:
            scope["upload"].file = body = await self.read_body(receive)
        except RequestAborted:
            return
        try:
            async with asyncio.TaskGroup() as group:
                listening = group.create_task(self.listen_for_disconnect(receive))
                request, response = self.create_request(scope, body)
                if request is not None:
                    response = await self.run_get_response(request)
                await self.send_response(response, send)
                listening.cancel()
        except* RequestAborted:
            pass
        finally:
            if response is not None:
                response.close()

    async def read_body(self, receive: Any) -> IO[bytes]:
        try:
            return await super().read_body(receive)
        except OSError as error:  # a large body waits in a temporary file
            raise ApiError(NO_STORAGE) from error
