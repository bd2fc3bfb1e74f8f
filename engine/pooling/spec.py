"""How a checkpoint is pooled. Whatever we would compute wrongly is refused here, before any download."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.checkpoints.checkpoint import Checkpoint
from engine.checkpoints.sentence_transformers import Module, Pipeline
from engine.models.encoders.families import POOLED_FAMILIES, EncoderSpec
from engine.models.encoders.head import ACTIVATIONS, DenseLayer, HeadLayer, HeadNorm, TokenLogits
from engine.pooling.task import CLASSIFIER, OTHER_HEADS, architecture, asked_task
from engine.types.checks import Validator
from engine.types.config import EngineConfig
from engine.types.errors import InvalidConfig, InvalidValue, UnsupportedModel
from engine.types.pooler_config import PoolerConfig
from engine.types.pooling import MAX_DIMENSIONS, Task

MODES = {  # each with its switch in the older layout, in the order in which their vectors are joined
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
MAX_LABELS = 2**16

_check = Validator(InvalidValue)


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    """A model, and all that lies between its hidden states and its results."""

    task: Task
    encoder: EncoderSpec
    pipeline: Pipeline
    modes: tuple[str, ...]  # of `MODES`
    head: tuple[HeadLayer, ...]
    outputs: int  # the width after the head
    labels: tuple[str, ...]
    activation: str | None  # of logits: one of `ACTIVATIONS`. A vector is normalised instead
    use_activation: bool  # unless a request says
    overrides: PoolerConfig
    window: int  # unless max_model_len says


def read_pooling_spec(config: EngineConfig, checkpoint: Checkpoint) -> PoolingSpec:
    """Reads and checks a checkpoint's configs. Raises `UnsupportedModel` or `InvalidConfig`."""
    family, named = str(checkpoint.config.get("model_type")), architecture(checkpoint)
    if family not in POOLED_FAMILIES:
        advice = " To generate text with it, set runner to generate." if named.endswith("ForCausalLM") else ""
        raise UnsupportedModel(
            f"Embeddings and scores are not supported for the model type {family!r}. "
            f"They are for: {', '.join(POOLED_FAMILIES)}.{advice}"
        )
    if named.endswith(OTHER_HEADS[1:]) and asked_task(config) != "embed":
        raise UnsupportedModel(
            f"The head of {named} is not supported. For embeddings without it, set convert to embed."
        )
    try:
        return _read(config, checkpoint, POOLED_FAMILIES[family](checkpoint.config))
    except InvalidConfig:
        raise
    except InvalidValue as error:
        raise UnsupportedModel(f"The checkpoint's {error}") from error


def _read(config: EngineConfig, checkpoint: Checkpoint, encoder: EncoderSpec) -> PoolingSpec:
    pipeline, overrides = Pipeline.read(checkpoint), PoolerConfig.read(config.pooler_config or {})
    asked, pooling = asked_task(config), pipeline.find("Pooling")
    has_logits = architecture(checkpoint).endswith(CLASSIFIER) or pipeline.find("LogitScore")
    classifies = asked != "embed" and (asked == "classify" or pipeline.is_cross_encoder or (has_logits and not pooling))
    if pooling and bool(classifies) == pipeline.is_cross_encoder:
        modes = (overrides.mode,) if overrides.mode else _modes(pooling.config)
        head = _module_layers(pipeline.modules, encoder.width * len(modes))
    elif classifies:
        modes, head = (overrides.mode or encoder.classifier_mode,), _classifier(checkpoint, pipeline, encoder)
    else:
        modes, head = (overrides.mode or ("lasttoken" if encoder.decoder else "mean"),), []
    if not pooling and (other := next((one for one in pipeline.modules if one.kind != "LogitScore"), None)):
        raise UnsupportedModel(f"modules.json lists {other.kind} with no Pooling before it, which is not supported.")
    outputs = head[-1].outputs if head else encoder.width * len(modes)
    normalizes = bool(encoder.decoder) and not pooling
    if not classifies and head and head[-1] == HeadNorm(None, outputs):
        head, normalizes = head[:-1], True
    if overrides.dimensions and (classifies or overrides.dimensions > outputs):
        most = "unset for a model that makes no embeddings" if classifies else f"at most {outputs}"
        raise InvalidConfig(f"pooler_config's dimensions must be {most}.", "pooler_config")
    if pipeline.dimensions is not None:
        _check.integer("truncate_dim", pipeline.dimensions, 1, outputs)
    window = pipeline.window or checkpoint.tokenizer_info.get("model_max_length") or encoder.context
    _check.number("max_seq_length", window, 1, 1e300)  # transformers writes 1e30 for no limit
    by_default = bool(classifies) or normalizes
    return PoolingSpec(
        task=("score" if outputs == 1 else "classify") if classifies else "embed",
        encoder=encoder,
        pipeline=pipeline,
        modes=modes,
        head=tuple(head),
        outputs=outputs,
        labels=_labels(checkpoint.config, outputs) if classifies else (),
        activation=_logit_activation(checkpoint.config, pipeline, outputs) if classifies else None,
        use_activation=by_default if overrides.use_activation is None else overrides.use_activation,
        overrides=overrides,
        window=int(min(window, encoder.context)),
    )


def _modes(config: Mapping[str, Any]) -> tuple[str, ...]:
    given = config.get("pooling_mode") or [mode for mode, old in MODES.items() if config.get(f"pooling_mode_{old}")]
    modes = tuple(given or ["mean"]) if isinstance(given, list) else (given,)
    if len(modes) > len(MODES):
        _check.refuse("pooling_mode", given, f"at most {len(MODES)} modes")
    for mode in modes:
        _check.choice("pooling_mode", mode, MODES)
    return modes


def _module_layers(modules: tuple[Module, ...], width: int) -> list[HeadLayer]:
    """Returns the layers of the modules that follow the Pooling one, whose vectors are `width` wide."""
    if modules[0].kind != "Pooling":
        raise UnsupportedModel(f"modules.json lists {modules[0].kind} before Pooling, which is not supported.")
    layers: list[HeadLayer] = []
    for module in modules[1:]:
        config, folder = module.config, module.folder
        ends = ("sentence_embedding", "scores") if module is modules[-1] else ("sentence_embedding",)
        _check.choice(f"{folder}/module_input_name", config.get("module_input_name") or ends[0], ends[:1])
        _check.choice(f"{folder}/module_output_name", config.get("module_output_name") or ends[0], ends)
        _check.choice(f"module {folder}", module.kind, ("Dense", "LayerNorm", "Normalize"))
        if module.kind == "Dense":
            if config.get("use_residual"):
                _check.refuse(f"{folder}/use_residual", True, "false")
            _check.integer(f"{folder}/out_features", outputs := config.get("out_features", 0), 1, MAX_DIMENSIONS)
            activation = _activation(config.get("activation_function", "torch.nn.Tanh"), "GELU")
            layers.append(DenseLayer(f"{folder}/linear", width, outputs, activation, bool(config.get("bias", True))))
        else:
            layers.append(HeadNorm(f"{folder}/norm" if module.kind == "LayerNorm" else None, width))
        width = layers[-1].outputs
    return layers


def _classifier(checkpoint: Checkpoint, pipeline: Pipeline, encoder: EncoderSpec) -> list[HeadLayer]:
    """Returns the checkpoint's classifier, or one that reads a language model's logits of a few tokens."""
    config, logit_score = checkpoint.config, pipeline.find("LogitScore")
    tokens = config.get("classifier_from_token")
    if not tokens and not logit_score and architecture(checkpoint).endswith(CLASSIFIER):
        labels = len(config["id2label"]) if isinstance(config.get("id2label"), dict) else 2
        _check.integer("num_labels", labels := config.get("num_labels", labels), 1, MAX_LABELS)
        return encoder.classifier(labels)
    if encoder.decoder is None:
        raise UnsupportedModel("The checkpoint has no classifier, so it can only make embeddings.")
    if logit_score and not tokens:
        ids = [logit_score.config.get(name) for name in ("false_token_id", "true_token_id")]
        ids, difference = (ids[1:], False) if ids[0] is None else (ids, True)
    else:
        method, tokens = config.get("method") or "from_2_way_softmax", tokens or ["no", "yes"]
        _check.choice("method", method, ("from_2_way_softmax", "no_post_processing"))
        difference, vocabulary = method == "from_2_way_softmax", checkpoint.load_tokenizer()
        ids = [vocabulary.token_to_id(str(token)) for token in tokens] if isinstance(tokens, list) else [None]
        if None in ids or (difference and len(ids) != 2):
            _check.refuse("classifier_from_token", tokens, 'tokens of its vocabulary, such as ["no", "yes"]')
    for token in ids:
        _check.integer("true_token_id or false_token_id", token, 0, encoder.vocab_size - 1)
    names = encoder.decoder.family.names
    table = f"{names.body}.{names.embedding}" if encoder.decoder.tied_head else f"{names.head}.weight"
    return [TokenLogits(table, (encoder.vocab_size, encoder.width), tuple(map(int, ids)), difference)]  # type: ignore[arg-type]


def _labels(config: Mapping[str, Any], count: int) -> tuple[str, ...]:
    named = config["id2label"] if isinstance(config.get("id2label"), dict) else {}
    return tuple(str(named.get(str(i), f"LABEL_{i}")) for i in range(count))


def _logit_activation(config: Mapping[str, Any], pipeline: Pipeline, labels: int) -> str:
    """Returns the activation that any of sentence-transformers' three places names, or else the usual one."""
    inner = config["sentence_transformers"] if isinstance(config.get("sentence_transformers"), dict) else {}
    if path := pipeline.activation or inner.get("activation_fn") or config.get("sbert_ce_default_activation_function"):
        return _activation(path)
    if labels == 1 or config.get("problem_type") == "multi_label_classification":
        return "Sigmoid"
    return "Identity" if config.get("problem_type") == "regression" else "Softmax"


def _activation(path: Any, *others: str) -> str:
    """Returns the name of one of torch's activations, given the path of its class."""
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.") or name not in (*ACTIVATIONS, *others):
        _check.refuse("activation function", path, f"one of torch's {', '.join((*ACTIVATIONS, *others))}")
    return name
