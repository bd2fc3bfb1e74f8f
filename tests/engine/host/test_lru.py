import random
from concurrent.futures import ThreadPoolExecutor

from engine.host.lru import ENTRY_BYTES, Cache

ENTRY = 100 + ENTRY_BYTES


def filled(keys, capacity):
    cache = Cache(capacity)
    for key in keys:
        cache.put(key, key.upper(), 100)
    return cache


def test_what_was_used_longest_ago_goes_first():
    cache = filled("abc", 3 * ENTRY)
    assert cache.get("a") == "A"
    cache.put("d", "D", 101)  # too large for the room of one
    assert [cache.get(key) for key in "abcd"] == ["A", None, None, "D"]
    assert cache.size == 2 * ENTRY + 1


def test_a_value_that_could_never_fit_evicts_nothing():
    cache = filled("a", 2 * ENTRY)
    cache.put("b", "B", 2 * ENTRY)
    assert (cache.get("a"), cache.get("b")) == ("A", None)


def test_a_key_that_is_put_twice_counts_once():
    assert filled("aa", 9 * ENTRY).size == ENTRY


def test_empty_values_are_bounded_too():
    cache = Cache(10 * ENTRY_BYTES)
    for key in range(100):
        cache.put(key, "", 0)
    assert [key for key in range(100) if cache.get(key) is not None] == list(range(90, 100))


def test_its_size_stays_true_between_threads():
    cache = Cache(5 * ENTRY)

    def churn(seed):
        for key in random.Random(seed).choices(range(20), k=5000):
            assert cache.get(key) in (None, key)
            cache.put(key, key, 100)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, range(4)))
    assert cache.size == ENTRY * sum(cache.get(key) is not None for key in range(20)) == 5 * ENTRY
