"""Every protocol that the service speaks. A line here gives one its route, its batches and its OpenAPI schema."""

from inference_site.protocols.messages import protocol as messages
from inference_site.protocols.openai import batch_chat, chat, completions
from inference_site.protocols.pooling import classify, embeddings, scoring
from inference_site.protocols.responses import protocol as responses

GENERATION = [module.PROTOCOL for module in (chat, completions, responses, messages, batch_chat)]
POOLING = [embeddings.PROTOCOL, scoring.RERANK, scoring.SCORE, classify.PROTOCOL]
PROTOCOLS = {protocol.kind: protocol for protocol in GENERATION + POOLING}
ENDPOINTS = {protocol.path: protocol for protocol in PROTOCOLS.values()}
POST_ROUTES = {path: protocol for protocol in PROTOCOLS.values() for path in (protocol.path, *protocol.other_paths)}
PARSED_ROUTES = POST_ROUTES | {messages.COUNT_TOKENS.path: messages.COUNT_TOKENS}  # all whose body a protocol reads
