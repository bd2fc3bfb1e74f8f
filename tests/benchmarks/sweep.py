"""Every causal language model type in the installed transformers, shrunk and random, against its own forward pass.

    python -m tests.benchmarks.sweep [MODEL_TYPE ...]

Windows are shrunk to where the prompts reach past them and the engine's probe doesn't.
Each runs on the backend that the engine picks, and the totals tell the two apart. It fails if any type is served
wrongly, or one of our decoder's is refused.
"""

import copy
import json
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from engine import LLM, SamplingParams, UnsupportedModel
from engine.kernels.cpu.program import compile_interpreter
from engine.models.families import FAMILIES
from tests.checkpoints import make_tokenizer, randomise
from tests.engine.driving import generate, random_prompts

TOLERANCE = 1e-3
BACKENDS = {"own": "our decoder", "general": "the Transformers backend"}
SECONDS = 90
MOST_PARAMETERS = 30_000_000
LAYERS = 4
SIZES = {
    320: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd n_embed embed_dim embedding_size embedding_dim word_embed_proj_dim dim emb_dim",
    96: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank expert_intermediate_size",
    4: "num_attention_heads n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads num_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads zero_expert_num",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads "
    "num_global_key_value_heads",
    16: "head_dim kv_channels v_head_dim linear_key_head_dim linear_value_head_dim global_head_dim mamba_d_head "
    "mamba_d_state mamba_chunk_size hidden_size_per_layer_input attention_head_dim index_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups",
    0: "num_kv_shared_layers",
    48: "index_topk sliding_window window_size attention_chunk_size floor_scale attention_window_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
SMALL = {name: size for size, names in [*SIZES.items(), (LAYERS, DEPTHS)] for name in names.split()}


def shrink(config, variant):
    """The variants are drafts at rules between sizes, tried in turn."""
    layers, given = getattr(config, "num_hidden_layers", None), {}
    for name, value in config.to_dict().items():
        if isinstance(inner := vars(config).get(name), PreTrainedConfig):
            given[name] = shrink(inner, variant).to_dict()
        elif name in SMALL and type(value) is int and value > 0:
            given[name] = SMALL[name]
        elif name == "is_decoder":
            given[name] = True
        elif name.endswith("token_id") and value is not None:
            given[name] = 0 if name.startswith("pad") else 2
        elif isinstance(value, list) and len(value) == layers:
            kinds = list({json.dumps(kind): kind for kind in value}.values())
            given[name] = (kinds * LAYERS)[:LAYERS]
    if variant == 1 and "num_key_value_heads" in given:
        given["num_key_value_heads"] = SMALL["num_attention_heads"]
    if variant == 2:
        given |= {name: SMALL[name] for name, value in config.to_dict().items() if name in SMALL and value is None}
    if "attn_layer_indices" in vars(config):
        given["attn_layer_indices"] = [1, 3]
    if "attn_layer_period" in vars(config):
        given |= {"attn_layer_period": 2, "attn_layer_offset": 1}
    if "qk_rope_head_dim" in given:
        given.pop("head_dim", None)
    return type(config)(**given)


def tiny_model(family):
    failure = None
    for variant in range(3):
        try:
            config = shrink(AutoConfig.for_model(family), variant)
            with torch.device("meta"):
                size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError(f"it still has {size} parameters")
            model = randomise(AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval())
            if not model(input_ids=torch.tensor([[5, 6, 7]]), use_cache=False).logits.isfinite().any():
                raise ValueError("its logits aren't finite")
            return model
        except Exception as error:
            failure = failure or error
    raise failure


@torch.no_grad()
def judge(family):
    with tempfile.TemporaryDirectory() as folder:
        try:
            (model := tiny_model(family)).save_pretrained(folder)
        except Exception as error:
            return "not shrunk", f"{type(error).__name__}: {error}"
        make_tokenizer().save(f"{folder}/tokenizer.json")
        try:
            llm = LLM(folder, max_model_len=160, max_num_batched_tokens=23, kv_cache_memory_bytes=2**26)
        except UnsupportedModel as error:
            return "FAILED" if family in FAMILIES else "refused", str(error)
        params = SamplingParams(seed=0, max_tokens=6, ignore_eos=True, logprobs=5, prompt_logprobs=5)
        errors = []
        for result in generate(llm, random_prompts([1, 37, 140]), params):
            ids = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]])
            expected = model(input_ids=ids, use_cache=False).logits[0].log_softmax(-1).clamp(min=-9999)
            for row, reported in zip(expected, result.prompt_logprobs[1:] + result.outputs[0].logprobs, strict=True):
                errors += [abs(row[token].item() - entry.logprob) for token, entry in reported.items()]
        worst = torch.tensor(errors).max().item()
        backend = BACKENDS[llm.engine.info.route]
        if worst < TOLERANCE:
            return f"match on {backend}", f"error {worst:.1e}. {llm.engine.info.unused_towers}"
        return "WRONG", f"on {backend}, error {worst:.1e}"


def judge_apart(family):
    """In a fork, so that no model's crash, hang or memory reaches the next."""
    context = multiprocessing.get_context("fork")
    verdicts = context.SimpleQueue()
    (child := context.Process(target=lambda: verdicts.put([str(part)[:300] for part in judge(family)]))).start()
    child.join(SECONDS)
    child.kill()
    return ("FAILED", f"exit code {child.exitcode}") if verdicts.empty() else verdicts.get()


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # a fork can't use its parent's threads
    compile_interpreter()
    import engine.transformers_backend.loading  # noqa: F401 (once, instead of in every fork)

    counts = Counter()
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = judge_apart(family)
        counts[verdict] += 1
        print(json.dumps({"type": family, "verdict": verdict, "detail": " ".join(detail.split())}), flush=True)
    print(json.dumps({"transformers": transformers.__version__, **counts}))
    return bool(counts["WRONG"] or counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
