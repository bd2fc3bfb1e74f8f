"""The keys of the prefix cache. A block's digest covers all that its keys and values depend on."""

import hashlib

from engine.scheduling.sequence import Sequence


def block_digest(sequence: Sequence, index: int, block_size: int) -> bytes:
    """Returns the digest of one of a sequence's full blocks.

    It covers the root, every token up to the block's end, every picture or clip that has begun by then, and the later
    tokens that any of those see.
    """
    digests = sequence.digests
    while len(digests) <= index:
        parent = digests[-1] if digests else _root(sequence)
        start = len(digests) * block_size
        end = start + block_size
        content = sequence.tokens[start:end].tobytes()
        if sequence.media or sequence.bidirectional:
            media = "".join(f"{item.digest}@{item.offset}" for item in sequence.media if start <= item.offset < end)
            content += media.encode() + sequence.lookahead(start, end)
        digests.append(hashlib.sha256(parent + content).digest())
    return digests[index]


def _root(sequence: Sequence) -> bytes:
    """Returns the digest that the first block's follows from: of the salt, and of which rotations it uses."""
    return hashlib.sha256(f"{sequence.rope_offset}:{sequence.cache_salt}".encode()).digest()
