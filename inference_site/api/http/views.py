"""A DRF view that can wait. Its steps are DRF's own, but awaited, so a waiting client holds no thread."""

from typing import Any

from rest_framework.exceptions import MethodNotAllowed
from rest_framework.views import APIView

from inference_site.common.threads import on_database_thread


class AsyncView(APIView):
    """An `APIView` whose handlers are coroutines, which run only once the caller is authenticated."""

    request: Any  # DRF's wrapper of an ASGI request, whose `scope` has what `asgi.py` put there
    http_method_names = ["get", "post", "patch", "delete"]

    async def dispatch(self, request: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        self.request = request = self.initialize_request(request, *args, **kwargs)
        self.headers = self.default_response_headers
        try:
            await on_database_thread(self.initial, request, *args, **kwargs)
            if request.method not in self.allowed_methods:
                raise MethodNotAllowed(request.method)
            response = await getattr(self, request.method.lower())(request, *args, **kwargs)
        except Exception as error:
            response = self.handle_exception(error)
        return self.finalize_response(request, response, *args, **kwargs)
