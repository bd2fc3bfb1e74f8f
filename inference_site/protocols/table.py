"""Every protocol that the service speaks. A line here gives one its route, its batches and its OpenAPI schema."""

from inference_site.protocols import chat, completions
from inference_site.protocols.responses import protocol as responses

PROTOCOLS = {protocol.kind: protocol for protocol in (chat.PROTOCOL, completions.PROTOCOL, responses.PROTOCOL)}
ENDPOINTS = {protocol.path: protocol for protocol in PROTOCOLS.values()}
