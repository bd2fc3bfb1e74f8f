"""A caller's stored pictures and clips. Another key's are not found, exactly as if no one had them."""

from django.http import HttpResponseBase
from rest_framework.request import Request
from rest_framework.views import APIView

from inference_site.api.auth import caller
from inference_site.errors import ApiError, Failure
from inference_site.media.download import file_response
from inference_site.media.models import MediaFile

NO_SUCH_MEDIA = Failure(404, "media_not_found", "No stored request of this key has a picture or clip with that digest.")


class MediaContent(APIView):
    def get(self, request: Request, digest: str) -> HttpResponseBase:
        if file := MediaFile.objects.owned_by(caller(request).pk).filter(digest=digest).first():
            return file_response(file)
        raise ApiError(NO_SUCH_MEDIA)
