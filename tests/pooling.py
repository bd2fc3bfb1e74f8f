"""Tiny random embedders, rerankers and classifiers, written by transformers, with sentence-transformers' files."""

import json
import string
from pathlib import Path

from tokenizers import BertWordPieceTokenizer, Tokenizer, processors

from tests.checkpoints import CHATML, make_tokenizer, randomise

WINDOW, WIDTH = 64, 32
LABELS = ("negative", "neutral", "positive")
WORDS = ["the", "one", "two", "three", "banana", "hello", "query", "passage"]
LETTERS = string.ascii_letters + string.digits
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *LETTERS, *string.punctuation]
VOCABULARY += [f"##{letter}" for letter in LETTERS]
SHAPE = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ROBERTA = {"max_position_embeddings": WINDOW + 2, "type_vocab_size": 1, "pad_token_id": 1}
IDS = {"pad_token_id": 1, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
FAMILIES = {
    "bert": {"pad_token_id": 1},
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
    "modernbert": {"num_hidden_layers": 4, "local_attention": 8, **IDS},
    **dict.fromkeys(("qwen3", "qwen2", "llama", "mistral", "phi3"), DECODER),
}


def write_json(path: Path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def _save_tokenizer(folder, family):
    """Returns the vocabulary's size. Like many published ones, the tokenizer's file asks to truncate and to pad."""
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": WINDOW}
    if FAMILIES[family] is DECODER:
        tokenizer = make_tokenizer()
        tokenizer.add_tokens(["yes", "no"])
        config |= {"pad_token": "<|endoftext|>", "eos_token": "<|im_end|>", "chat_template": CHATML}
    else:
        ids = {token: i for i, token in enumerate(VOCABULARY)}
        tokenizer = Tokenizer.from_str(BertWordPieceTokenizer(ids, lowercase=False).to_str())
        config |= {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "cls", "sep", "mask")}
        if family == "bert":
            config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        elif "roberta" in family:
            tokenizer.post_processor = processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", config)
    return tokenizer.get_vocab_size()


def make_model(folder: Path, family="bert", kind="AutoModel", *, seed=0, **config):
    """Saves a model with one of transformers' auto classes, and no sentence-transformers files."""
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    shape = {**SHAPE, "max_position_embeddings": WINDOW, "vocab_size": _save_tokenizer(folder, family)}
    settings = transformers.AutoConfig.for_model(family, **{**shape, **FAMILIES[family], **config})
    model = randomise(getattr(transformers, kind).from_config(settings), seed)
    for name, parameter in model.named_parameters():
        if name.endswith("LayerNorm.weight"):
            parameter.data += 1
    model.save_pretrained(folder)
    return folder


def write_modules(folder: Path, *modules):
    """Lists modules after the transformer, in the older layout. Each is a kind and its config."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for i, (kind, config) in enumerate(modules, 1):
        listed.append({"idx": i, "name": str(i), "path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        if config:
            write_json(folder / f"{i}_{kind}" / "config.json", config)
    write_json(folder / "modules.json", listed)


def make_embedder(folder: Path, family="bert", *, prompts=None, default_prompt=None, pooling=None, **config):
    """An embedder with normalised vectors: the mean of an encoder's tokens, or a decoder's last."""
    make_model(folder, family, **config)
    usual = {"pooling_mode_lasttoken" if FAMILIES[family] is DECODER else "pooling_mode_mean_tokens": True}
    width = config.get("hidden_size", WIDTH)
    write_modules(folder, ("Pooling", {"word_embedding_dimension": width, **(pooling or usual)}), ("Normalize", None))
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": WINDOW, "do_lower_case": False})
    if prompts:
        settings = {"prompts": prompts, "default_prompt_name": default_prompt, "__version__": {}}
        write_json(folder / "config_sentence_transformers.json", settings)
    return folder


def make_reranker(folder: Path, family="bert", **config):
    return make_model(folder, family, "AutoModelForSequenceClassification", num_labels=1, **config)


def make_classifier(folder: Path, family="bert", **config):
    return make_model(folder, family, "AutoModelForSequenceClassification", id2label=dict(enumerate(LABELS)), **config)
