"""Tiny random checkpoints, written by transformers itself, with a real byte-level tokenizer."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CORPUS = "Yes. one two three four five six seven banana banana system user assistant Hello, my name is the"
SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["banana", CORPUS], trainer)
    return tokenizer


def randomise(model, seed=0):
    """Every parameter is random, norms and biases too, so that leaving one out changes the logprobs."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            scale = 1.5 * parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2
            is_offset = name.endswith("weight") and not parameter.any()  # such a norm adds the 1 itself
            parameter.copy_(noise * scale + (("norm" in name or "ln_" in name) and not is_offset))
            if name.endswith("linear_attn.dt_bias"):  # so that a state lasts for tens of tokens, as a trained one does
                parameter -= 4
    return model


def make_checkpoint(folder: Path, family="llama", *, dtype="float32", seed=0, shard_size="1GB", **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer()
    settings = AutoConfig.for_model(family, **{**SHAPE, "vocab_size": tokenizer.get_vocab_size(), **config})
    model = randomise(AutoModelForCausalLM.from_config(settings), seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"chat_template": CHATML, "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


def edit_json(path: Path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
