"""The families that can be pooled: what each is built from, where its tensors are, and its classifier's layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from engine.models.encoders import bert, modernbert
from engine.models.encoders.causal import CausalEncoder
from engine.models.encoders.head import DenseLayer, HeadLayer, HeadNorm
from engine.models.encoders.parts import EncoderShape, PackedModel
from engine.models.families import FAMILIES
from engine.models.layers.loader import Loader
from engine.models.spec import DecoderSpec, read_spec
from engine.types.checks import Validator
from engine.types.errors import InvalidValue

Config = Mapping[str, Any]

_check = Validator(InvalidValue)


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """A checked config of a model that can be pooled."""

    build: Callable[[Loader], PackedModel]
    vocab_size: int
    width: int
    context: int  # the most tokens that it has positions for
    other_prefixes: tuple[tuple[str, str], ...]  # as some checkpoints spell them, and as they are spelled here
    classifier: Callable[[int], list[HeadLayer]]  # by the number of labels
    classifier_mode: str = "cls"  # how the classifier's input is pooled
    decoder: DecoderSpec | None = None  # if it is causal


def _bert(given: Config) -> EncoderSpec:
    shape = EncoderShape.read(config := {**bert.DEFAULTS, **given})
    pooler = DenseLayer("pooler.dense", shape.width, shape.width, "Tanh")
    return EncoderSpec(
        build=partial(bert.Bert, config=config),
        vocab_size=shape.vocab_size,
        width=shape.width,
        context=shape.positions,
        other_prefixes=(("bert.", ""),),
        classifier=lambda labels: [pooler, DenseLayer("classifier", shape.width, labels)],
    )


def _roberta(given: Config) -> EncoderSpec:
    shape = EncoderShape.read(config := {**bert.DEFAULTS, **given})
    _check.integer("pad_token_id", padding_id := config.get("pad_token_id", 1), 0, shape.positions - 2)
    dense = DenseLayer("classifier.dense", shape.width, shape.width, "Tanh")
    return EncoderSpec(
        build=partial(bert.Bert, config=config, padding_id=padding_id),
        vocab_size=shape.vocab_size,
        width=shape.width,
        context=shape.positions - padding_id - 1,
        other_prefixes=(("roberta.", ""),),
        classifier=lambda labels: [dense, DenseLayer("classifier.out_proj", shape.width, labels)],
    )


def _modernbert(given: Config) -> EncoderSpec:
    shape = EncoderShape.read(config := {**modernbert.DEFAULTS, **given})
    _check.choice("classifier_pooling", config["classifier_pooling"], ("cls", "mean"))

    def classifier(labels: int) -> list[HeadLayer]:
        activations = {"gelu": "GELU", "silu": "SiLU", "relu": "ReLU", "tanh": "Tanh"}
        _check.choice("classifier_activation", named := config["classifier_activation"], activations)
        return [
            DenseLayer("head.dense", shape.width, shape.width, activations[named], bool(config.get("classifier_bias"))),
            HeadNorm("head.norm", shape.width, config["norm_eps"], bool(config.get("norm_bias"))),
            DenseLayer("classifier", shape.width, labels),
        ]

    return EncoderSpec(
        build=partial(modernbert.ModernBert, config=config),
        vocab_size=shape.vocab_size,
        width=shape.width,
        context=shape.positions,
        other_prefixes=(("model.", ""),),
        classifier=classifier,
        classifier_mode=config["classifier_pooling"],
    )


def _has_own_class(config: Config) -> bool:
    """Tells whether a checkpoint brings code for the class that makes its vectors or scores."""
    classes = config.get("auto_map")
    return isinstance(classes, Mapping) and bool(classes.keys() & {"AutoModel", "AutoModelForSequenceClassification"})


def _causal(given: Config) -> EncoderSpec:
    family = FAMILIES[given["model_type"]]
    stem, named = family.architecture.removesuffix("ForCausalLM"), given.get("architectures")
    if named and named not in ([stem + end] for end in ("Model", "ForCausalLM", "ForSequenceClassification")):
        _check.refuse("architectures", named, f"{stem}Model, or its form for causal LM or sequence classification")
    if given.get("use_bidirectional_attention"):
        _check.refuse("use_bidirectional_attention", True, "false")
    if _has_own_class(given) and "is_causal" not in given:
        raise InvalidValue(
            "auto_map names a model class of its own, which is never run here, and such classes often let each token "
            'see later ones. If this one is causal, say so with hf_overrides {"is_causal": true}.',
            "auto_map",
        )
    spec, names = read_spec({**given, "architectures": None}), family.names
    width, parts = spec.layers[0].width, (names.embedding, f"{names.layers}.", f"{names.norm}.")
    return EncoderSpec(
        build=partial(CausalEncoder, spec=spec),
        vocab_size=spec.vocab_size,
        width=width,
        context=spec.context,
        other_prefixes=tuple((part, f"{names.body}.{part}") for part in parts),
        classifier=lambda labels: [DenseLayer("score", width, labels, bias=False)],
        classifier_mode="lasttoken",
        decoder=spec,
    )


ENCODERS: dict[str, Callable[[Config], EncoderSpec]] = {  # by model_type
    "bert": _bert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
    "modernbert": _modernbert,
}
POOLED_FAMILIES = ENCODERS | dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "phi3"), _causal)  # of like layers
