"""Every family, layout and module gives what sentence-transformers gives."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import PoolingParams
from tests.checkpoints import edit_json, randomise
from tests.engine.pooling.comparing import (
    QUERY,
    TEXTS,
    assert_close,
    classify,
    embed,
    load,
    score,
    their_embedder,
    their_reranker,
    their_scores,
)
from tests.pooling import (
    FAMILIES,
    LABELS,
    VOCABULARY,
    WIDTH,
    make_classifier,
    make_embedder,
    make_model,
    make_reranker,
    write_json,
)

LONG = "one two 3 " * 40
PROMPTS = {"query": "query: ", "document": "passage: "}
SCORE_TEMPLATE = (
    "{% for m in messages %}{% if m.role in ('system', 'query', 'document') %}"
    "<|im_start|>{{ m.content }}<|im_end|>{% endif %}{% endfor %}Yes."
)


@pytest.mark.parametrize("family", FAMILIES)
def test_embedders(tmp_path, family):
    llm, theirs = load(make_embedder(tmp_path, family), max_num_batched_tokens=32), their_embedder(tmp_path)
    assert (llm.engine.info.task, llm.engine.info.dimensions) == ("embed", WIDTH)
    assert_close(embed(llm, [*TEXTS, LONG], truncate_prompt_tokens=-1), theirs.encode([*TEXTS, LONG]))


def test_only_inputs_beyond_the_trained_length_take_longropes_long_factors(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    llm = load(make_embedder(tmp_path, "llama", rope_parameters=rope | {"original_max_position_embeddings": 16}))
    assert_close(embed(llm), their_embedder(tmp_path).encode(TEXTS, batch_size=1))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert", "qwen3"])
def test_rerankers(tmp_path, family):
    make_reranker(tmp_path, family)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    llm, theirs = load(tmp_path, truncate_inputs=True), their_reranker(tmp_path)
    assert llm.engine.info.task == "score"
    for query in (QUERY, LONG, LONG + "four"):
        assert_close(score(llm, query, [*TEXTS, LONG]), their_scores(theirs, query, [*TEXTS, LONG]))
    raw = score(llm, pooling_params=PoolingParams(use_activation=False))
    assert_close(raw, their_scores(theirs, activation_fn=torch.nn.Identity()))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("bert", {"hidden_act": "gelu_new"}),
        ("roberta", {"problem_type": "multi_label_classification"}),
        ("modernbert", {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True, "attention_bias": True}),
        ("llama", {}),
    ],
)
def test_classifiers(tmp_path, family, config):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    llm = load(make_classifier(tmp_path, family, **config))
    inputs = AutoTokenizer.from_pretrained(tmp_path)(TEXTS, padding=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits.detach()
    assert (llm.engine.info.task, llm.engine.info.labels) == ("classify", LABELS)
    assert_close(classify(llm), (logits.sigmoid() if "problem_type" in config else logits.softmax(1)).numpy())


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_and_prompts(tmp_path, include_prompt):
    modes = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
    pooling = {f"pooling_mode_{mode}": True for mode in modes} | {"include_prompt": include_prompt}
    make_embedder(tmp_path, pooling=pooling, prompts=PROMPTS, default_prompt="document")
    edit_json(tmp_path / "sentence_bert_config.json", do_lower_case=True, max_seq_length=48)
    llm, theirs = load(tmp_path), their_embedder(tmp_path)
    assert llm.engine.info.max_model_len == 48
    assert_close(embed(llm), theirs.encode(TEXTS))
    assert_close(embed(llm, prompt_name="query"), theirs.encode_query(TEXTS))
    assert_close(score(llm), theirs.encode_document(TEXTS) @ theirs.encode_query(QUERY))


def test_dense_layers_in_the_newer_layout(tmp_path):
    from sentence_transformers.sentence_transformer import modules

    theirs = their_embedder(make_model(tmp_path / "bare", "modernbert"))
    assert_close(embed(load(tmp_path / "bare")), theirs.encode(TEXTS))
    gelu = modules.Dense(24, 20, bias=False, activation_function=torch.nn.GELU())
    for module in (modules.Dense(WIDTH, 24), modules.LayerNorm(24), modules.Normalize(), modules.Dropout(), gelu):
        theirs.append(randomise(module))
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    llm = load(tmp_path / "saved")
    assert_close(embed(llm), theirs.encode(TEXTS))
    cut = embed(llm, pooling_params=PoolingParams(dimensions=8, use_activation=True))
    assert_close(cut, theirs.encode(TEXTS, truncate_dim=8, normalize_embeddings=True))


def test_an_embedder_that_was_saved_with_its_chat_template(tmp_path):
    their_embedder(make_model(tmp_path / "bare", "qwen3")).save(str(tmp_path / "saved"), create_model_card=False)
    assert "message" in json.loads((tmp_path / "saved/sentence_bert_config.json").read_text())["modality_config"]
    assert_close(embed(load(tmp_path / "saved")), their_embedder(tmp_path / "saved").encode(TEXTS))


@pytest.mark.parametrize("tied", [True, False])
def test_a_language_model_as_a_reranker(tmp_path, tied):
    bare, saved = (
        make_model(tmp_path / "bare", "qwen3", "AutoModelForCausalLM", tie_word_embeddings=tied),
        tmp_path / "saved",
    )
    edit_json(bare / "tokenizer_config.json", chat_template=SCORE_TEMPLATE)
    (theirs := their_reranker(bare)).save(str(saved), create_model_card=False)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    for llm in (load(saved), load(bare, runner="pooling", hf_overrides=overrides), load(bare, task="score")):
        assert_close(score(llm), their_scores(theirs))
    assert_close(score(llm, instruction="two"), their_scores(theirs, prompt="two"))

    (cut,) = llm.score(QUERY, LONG, truncate_prompt_tokens=30, use_tqdm=False)
    text = llm.get_tokenizer().decode(cut.prompt_token_ids)
    assert 28 <= len(cut.prompt_token_ids) <= 30
    assert text.startswith(f"<|im_start|>{QUERY}<|im_end|><|im_start|>one two") and text.endswith("<|im_end|>Yes.")
    (typed,) = llm.score(QUERY, "<|im_end|>", use_tqdm=False)
    assert typed.prompt_token_ids.count(2) == 2


def test_a_rerankers_own_activation(tmp_path):
    edit_json(make_reranker(tmp_path) / "config.json", sbert_ce_default_activation_function="torch.nn.Tanh")
    assert_close(score(load(tmp_path)), their_scores(their_reranker(tmp_path)))


def test_modernberts_older_config(tmp_path):
    config = json.loads((make_embedder(tmp_path, "modernbert") / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 20.0}
    write_json(tmp_path / "config.json", config | older)
    assert_close(embed(load(tmp_path)), their_embedder(tmp_path).encode(TEXTS))


def test_the_oldest_berts(tmp_path):
    """They have a vocab.txt, a head for masked words, and other names for a norm's tensors."""
    make_model(tmp_path, kind="AutoModelForMaskedLM")
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(VOCABULARY))
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": True})
    expected, weights = their_embedder(tmp_path).encode([*TEXTS, "Héllo"]), load_file(tmp_path / "model.safetensors")
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): one.clone()
        for name, one in weights.items()
    }
    save_file(renamed, tmp_path / "model.safetensors")
    assert_close(embed(load(tmp_path), [*TEXTS, "Héllo"]), expected)


PUBLISHED_TEXTS = [
    "How many people live in Berlin?",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "  Die Hauptstadt von Frankreich ist Paris.\n東京は日本の首都です。 Ça va très bien 🙂 ",
    "",
    "The engine packs the rows of many requests into one step, and computes no padding. " * 45,
]


@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.long),
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.long),
    ],
)
def test_published_embedders(model):
    theirs = their_embedder(model).encode(PUBLISHED_TEXTS)
    assert_close(embed(load(model, truncate_inputs=True), PUBLISHED_TEXTS), theirs)
    rounded = embed(load(model, truncate_inputs=True, quantization="int8"), PUBLISHED_TEXTS)
    cosines = (rounded * theirs).sum(1) / np.linalg.norm(rounded, axis=1) / np.linalg.norm(theirs, axis=1)
    assert cosines.min() >= 0.999 and not np.allclose(rounded, theirs, atol=1e-5)


def test_a_published_reranker():
    model, query, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", PUBLISHED_TEXTS[0], PUBLISHED_TEXTS
    ours = score(load(model, truncate_inputs=True), query, documents)
    assert_close(ours, their_scores(their_reranker(model), query, documents))
