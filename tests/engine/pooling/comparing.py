"""Runs our engine and sentence-transformers, and returns arrays to compare."""

import numpy as np

from engine import LLM

TOLERANCE = 1e-4
TEXTS = ["hello", "The one Banana, two three!", "a [PAD] b", "x" * 37 + " the end"]
QUERY = "one banana?"


def load(folder, **settings):
    return LLM(folder, **{"device": "cpu", **settings})


def embed(llm, texts=TEXTS, **options):
    return np.array([one.outputs.embedding for one in llm.embed(texts, use_tqdm=False, **options)], np.float32)


def score(llm, query=QUERY, documents=TEXTS, **options):
    return np.array([one.outputs.score for one in llm.score(query, documents, use_tqdm=False, **options)], np.float32)


def classify(llm, texts=TEXTS, **options):
    return np.array([one.outputs.probs for one in llm.classify(texts, use_tqdm=False, **options)], np.float32)


def their_embedder(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def their_reranker(folder):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder), device="cpu")


def their_scores(model, query=QUERY, documents=TEXTS, **options):
    return model.predict([(query, document) for document in documents], **options)


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() < TOLERANCE
