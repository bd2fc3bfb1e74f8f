"""`/api/usage`: requests, tokens and cost, summed by any of day, key, model and team, as JSON or CSV."""

from django import forms
from django.http import HttpResponse
from rest_framework.request import Request
from rest_framework.views import APIView

from engine.types import InvalidRequest
from inference_site.api.http.json_responses import json_response
from inference_site.automation.base import IsOperator
from inference_site.usage import report

MOST_LINES = 10_000  # on a page of JSON


class UsageQuery(report.UsageFilter):
    """The filters, with how to group, format and page."""

    by = forms.CharField(required=False)
    format = forms.ChoiceField(required=False, choices=[("json", "json"), ("csv", "csv")])
    limit = forms.IntegerField(required=False, min_value=1, max_value=MOST_LINES)
    offset = forms.IntegerField(required=False, min_value=0, max_value=2**31)

    def clean_by(self) -> list[str]:
        ways = list(dict.fromkeys(self.cleaned_data["by"].replace(",", " ").split()))
        if not report.GROUPS.keys() >= set(ways):
            raise forms.ValidationError(f"Give some of {', '.join(report.FINEST)}, with commas between them.")
        return ways or list(report.FINEST)


class Usage(APIView):
    """`/api/usage`. An unknown parameter is refused, or a misspelt filter would silently bill for everything."""

    permission_classes = [IsOperator]

    def get(self, request: Request) -> HttpResponse:
        query = _read_query(request)
        rows, given = query.rows(), query.cleaned_data
        if given["format"] == "csv":
            report.write_csv(response := HttpResponse(content_type="text/csv; charset=utf-8"), rows, given["by"])
            return response
        start, limit = given["offset"] or 0, given["limit"] or MOST_LINES
        groups = list(report.summed(rows, given["by"])[start : start + limit + 1])
        return json_response(
            {
                "object": "list",
                "since": given["since"],
                "until": given["until"],
                "data": [report.line(group, given["by"]) for group in groups[:limit]],
                "has_more": len(groups) > limit,
                "total": report.line(rows.aggregate(**report.SUMS)),
            }
        )


def _read_query(request: Request) -> UsageQuery:
    """Returns the valid form of the query string. Raises `InvalidRequest`."""
    query = UsageQuery({name: ",".join(values) for name, values in request.query_params.lists()})
    if unknown := request.query_params.keys() - query.fields.keys():
        name = min(unknown)[:100]
        raise InvalidRequest(f"There is no parameter {name!r}. These are known: {', '.join(query.fields)}.", name)
    for name, problems in query.errors.items():
        problem = f"No {name} has that id." if name in ("key", "team") else problems[0]
        raise InvalidRequest(f"{name}: {problem}"[:300], name)
    return query
