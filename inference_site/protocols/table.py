"""Every protocol that the service speaks. A line here gives one its route, its batches and its OpenAPI schema."""

from inference_site.protocols import batch_chat, chat, completions
from inference_site.protocols.messages import protocol as messages
from inference_site.protocols.responses import protocol as responses

PROTOCOLS = {module.PROTOCOL.kind: module.PROTOCOL for module in (chat, completions, responses, messages, batch_chat)}
ENDPOINTS = {protocol.path: protocol for protocol in PROTOCOLS.values()}
PARSED_ROUTES = ENDPOINTS | {messages.COUNT_TOKENS.path: messages.COUNT_TOKENS}  # all whose body a protocol reads
