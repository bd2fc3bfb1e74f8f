import random


def mutated(content, count, seed=0):
    """Yields copies that are truncated, or have bytes changed or dropped, mostly where headers are."""
    chance = random.Random(seed)
    for _ in range(count):
        copy = bytearray(content)
        for _ in range(chance.choice([1, 1, 2, 8])):
            near = chance.randrange(min(len(copy), 400))
            place = chance.choice([near, len(copy) - 1 - near, chance.randrange(len(copy))])
            copy[place : place + 1] = chance.choice([b"", b"\0", b"\xff", *(chance.randbytes(1) for _ in range(5))])
        yield bytes(copy[: chance.randrange(len(copy))] if chance.random() < 0.1 else copy)
