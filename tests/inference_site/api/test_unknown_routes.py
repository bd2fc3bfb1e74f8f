import pytest

pytestmark = pytest.mark.filterwarnings("ignore:No directory at")


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/audio/speech", "GET /docs lists the routes."),
        ("/v1", "GET /docs lists the routes."),
        ("/nothing", "GET /docs lists the routes."),
        ("/chat/completions", "The route is '/v1/chat/completions': add /v1 to the base URL."),
        ("/models/owner/name", "The route is '/v1/models/owner/name': add /v1 to the base URL."),
        ("/v1/v1/models", "The route is '/v1/models': this client adds /v1 itself, so leave it out of the base URL."),
        ("/v1//chat/completions/", "The route is '/v1/chat/completions'."),
        ("/v1/detokenize", "The route is '/detokenize'."),
    ],
)
def test_the_base_url_is_blamed_only_when_it_is_wrong(client, path, advice):
    response = client.post(path)
    assert (response.status_code, response.json()["error"]["code"]) == (404, "unknown_route")
    assert response.json()["error"]["message"] == f"There is no route POST {path!r}. {advice}"


@pytest.mark.parametrize(("path", "ours"), [("/api/tags", "/v1/models"), ("/v1/api/chat", "/v1/chat/completions")])
def test_ollamas_routes_point_to_ours(client, path, ours):
    message = client.get(path).json()["error"]["message"]
    assert "Ollama" in message and message.endswith(f"{ours}.")
