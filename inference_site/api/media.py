"""A caller's stored pictures and clips. Another key's are not found, exactly as if no one had them."""

import asyncio

from django.http import HttpResponseBase
from rest_framework.request import Request

from inference_site.api.http.auth import caller
from inference_site.api.http.views import AsyncView
from inference_site.common.errors import ApiError, Failure
from inference_site.media.models import MediaFile
from inference_site.media.store import file_response

NO_SUCH_MEDIA = Failure(404, "media_not_found", "No stored request of this key has a picture or clip with that digest.")


class MediaContent(AsyncView):
    """Downloads a picture or clip of one of the caller's requests."""

    http_method_names = ["get"]

    async def get(self, request: Request, digest: str) -> HttpResponseBase:
        if file := await MediaFile.objects.owned_by(caller(request).pk).filter(digest=digest).afirst():
            return await asyncio.to_thread(file_response, file)
        raise ApiError(NO_SUCH_MEDIA)
