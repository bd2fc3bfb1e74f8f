"""Reads how a checkpoint says that it is quantized. What we would compute wrongly is refused before a download."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from engine.checkpoints.checkpoint import MODELOPT_CONFIG, QUANTIZER_CONFIGS, Checkpoint
from engine.checkpoints.experts import EXPERT, first_expert_spellings
from engine.checkpoints.quantized.layouts import MXFP4_GROUP, SMALLEST_GROUP, Layout, Shape
from engine.checkpoints.quantized.rules import ROUTER, Rule, left_as_floats, pattern_test, target_test
from engine.types.checks import Validator
from engine.types.errors import InvalidValue, UnsupportedModel

Config = Mapping[str, Any]

MAX_RULES = 4096
# The keys by which older configs show their method.
SIGNS = {
    "load_in_4bit": "bitsandbytes",
    "w_bit": "awq",
    "desc_act": "gptq",
    "damp_percent": "gptq",
    "quant_algo": "modelopt",
}
# The packing of each format of compressed-tensors, by the type of its values.
PACKINGS: dict[str, dict[str, Any]] = {
    "pack-quantized": {"int": "int32"},
    "int-quantized": {"int": "int8"},
    "float-quantized": {"float": "fp8"},
    "naive-quantized": {"int": "int8", "float": "fp8"},
}

_check = Validator(InvalidValue)


@dataclass(frozen=True)
class QuantizationConfig:
    """A checked config of a quantized checkpoint."""

    method: str  # as the `quantization` setting names it
    rules: Sequence[Rule]  # the first that matches a module counts
    kept_wider: Sequence[str] = ()  # what else it asks to have quantized, and we don't

    @cached_property
    def layouts(self) -> list[Layout]:
        """Every layout that it uses."""
        return list(dict.fromkeys(rule.layout for rule in self.rules if rule.layout))

    @property
    def names(self) -> list[str]:
        """The values of the `quantization` setting that describe it."""
        return [self.method, *["fp8"] * any(layout.packing == "fp8" for layout in self.layouts)]

    def __str__(self) -> str:
        kinds = (one.packing.upper() if "fp" in one.packing else f"{one.bits}-bit" for one in reversed(self.layouts))
        title = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "", "mxfp4": ""}.get(self.method, self.method)
        return f"{title} {' and '.join(dict.fromkeys(kinds))}".strip()

    def layout_of(self, *spellings: str) -> Layout | None:
        """Returns the layout that the config gives a module, by any of its names, or None if it leaves it as floats."""
        return next((rule.layout for rule in self.rules if any(map(rule.matches, spellings))), None)

    def predict(
        self, shapes: Mapping[str, Shape], other_prefixes: Collection[tuple[str, str]] = ()
    ) -> dict[str, Layout]:
        """Returns the layout of each of these tensors that the config says is quantized.

        The config may spell names with `other_prefixes`, as `StoredWeights` takes them. A layer's first expert stands
        for the others, and routers count as floats, since most tools pass over them without saying so.
        """

        @cache
        def layout(module: str) -> Layout | None:
            ours = first_expert_spellings(module)
            others = [other + one[len(own) :] for other, own in other_prefixes for one in ours if one.startswith(own)]
            return None if ROUTER.fullmatch(module) else self.layout_of(*ours, *others)

        matrices = (name for name, shape in shapes.items() if len(shape) == 2 and name.endswith(".weight"))
        found = {name: layout(EXPERT.sub("0", name).removesuffix(".weight")) for name in matrices}
        return {name: one for name, one in found.items() if one and one.holds(*shapes[name])}


def read_quantization(checkpoint: Checkpoint) -> QuantizationConfig | None:
    """Returns how a checkpoint is quantized, or None if it doesn't say that it is. Raises `UnsupportedModel`."""
    try:
        if not (given := _find(checkpoint)):
            return None
        if (method := str(given["quant_method"]).lower()) not in READERS:
            raise UnsupportedModel(
                f"The checkpoint is quantized with {method[:40]}, which isn't supported. Use one in AWQ, GPTQ, "
                "compressed-tensors, FP8, MXFP4 or GGUF, or the unquantized one with quantization set to int4 or int8."
            )
        return READERS[method](given)
    except InvalidValue as error:
        raise UnsupportedModel(f"The checkpoint's quantization_config isn't supported: {error}") from error


def _find(checkpoint: Checkpoint) -> Config:
    """Returns the settings from wherever their tool put them, with a `quant_method`. Empty if there are none."""
    config = checkpoint.config
    if isinstance(config.get("quantization"), Mapping) and "bits" in config["quantization"]:
        return {"quant_method": "mlx"}
    places = [one for one in (config, config.get("text_config")) if isinstance(one, Mapping)]
    found = (one.get(key) for one in places for key in ("quantization_config", "compression_config"))
    given = _object("quantization_config", next(filter(None, found), None))
    stated = bool(given)
    if str(given.get("quant_method")).lower() in ("none", "gptq", "awq"):
        given = {**next(filter(None, map(checkpoint.read_json, QUANTIZER_CONFIGS)), {}), **given}
    if given.get("quant_method"):
        return given
    if modelopt := _object("quantization", checkpoint.read_json(MODELOPT_CONFIG).get("quantization")):
        return {**modelopt, "quant_method": "modelopt"}
    method = next((method for key, method in SIGNS.items() if key in given), None)
    return {**given, "quant_method": method or "a method that it doesn't name"} if method or stated else {}


def _awq(given: Config) -> QuantizationConfig:
    for key in ("version", "format", "checkpoint_format"):
        _check.choice(f"AWQ's {key}", str(given.get(key) or "gemm").lower(), ("gemm",))
    if given.get("backend") == "llm-awq":
        _check.refuse("AWQ's backend", given["backend"], "autoawq")
    if given.get("zero_point") is False:
        _check.refuse("AWQ's zero_point", False, "true")

    def layout(own: Config) -> Layout:
        bits, group = (own.get(new, own.get(old)) for new, old in (("bits", "w_bit"), ("group_size", "q_group_size")))
        return Layout(packing="awq", bits=_bits(bits, (4,)), group=_group(group), symmetric=False)

    return QuantizationConfig("awq", _quantizer_rules(given, layout))


def _gptq(given: Config) -> QuantizationConfig:
    version = str(given.get("checkpoint_format") or given.get("format") or "gptq").lower()
    _check.choice(
        "GPTQ's checkpoint_format", "marlin" if given.get("is_marlin_format") else version, ("gptq", "gptq_v2")
    )

    def layout(own: Config) -> Layout:
        return Layout(
            packing="gptq",
            bits=_bits(own.get("bits"), (2, 3, 4, 8)),
            group=_group(own.get("group_size", -1)),
            symmetric=bool(own.get("sym", True)),
            reordered=bool(own.get("desc_act")) and not own.get("static_groups"),
            zeros_less_one=version == "gptq",
        )

    return QuantizationConfig("gptq", _quantizer_rules(given, layout))


def _quantizer_rules(given: Config, layout: Callable[[Config], Layout]) -> list[Rule]:
    """Returns the rules of AWQ or GPTQ, whose `dynamic` changes the settings of some modules, or leaves them out."""

    def checked(own: Config) -> Layout:
        for key in ("rotation", "adapter"):
            if own.get(key):
                _check.refuse(key, own[key], "absent")
        _check.choice("pack_dtype", own.get("pack_dtype") or "int32", ("int32",))
        return layout(own)

    usual = checked(given)
    rules = [left_as_floats(_names(given, "modules_to_not_convert"), head=not given.get("lm_head"))]
    for pattern, changes in _object("dynamic", given.get("dynamic")).items():
        own = None if pattern.startswith("-:") else checked({**given, **_object("each of dynamic", changes)})
        rules.append(Rule(pattern_test(pattern.removeprefix("-:").removeprefix("+:")), own))
    return [*rules, Rule(bool, usual)]


def _fp8(given: Config) -> QuantizationConfig:
    if semantics := given.get("weight_scale_semantics"):  # GPTQModel's, which divides by tensors of the usual name
        _check.refuse("weight_scale_semantics", semantics, "absent")
    _check.choice("FP8's fmt", given.get("fmt") or "e4m3", ("e4m3",))
    _check.choice("expert_dtype", given.get("expert_dtype") or "fp8", ("fp8",))
    if block := given.get("weight_block_size"):
        blocks = [_block("weight_block_size", block)]
    else:  # by tensor or by channel, or in the blocks that some tools leave unsaid
        blocks = [(None, None), (1, None), (128, 128)]
    rules = [Rule(bool, Layout(packing="fp8", bits=8, rows=rows, group=group)) for rows, group in blocks]
    lists = ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore")
    floats = left_as_floats([name for key in lists for name in _names(given, key)], head=True)
    has_cache = any(given.get(key) for key in ("kv_cache_scheme", "kv_cache_quant_algo"))
    activations = str(given.get("quant_algo")).upper() != "FP8_PB_WO"  # whose last letters mean "weights only"
    return QuantizationConfig("fp8", [floats, *rules], ["activations"] * activations + ["KV cache"] * has_cache)


def _mxfp4(given: Config) -> QuantizationConfig:
    """Reads gpt-oss's format, which is for experts alone."""
    experts = Rule(lambda module: ".experts." in module, Layout(packing="mxfp4", bits=4, group=MXFP4_GROUP))
    return QuantizationConfig("mxfp4", [left_as_floats(_names(given, "modules_to_not_convert"), head=True), experts])


def _modelopt(given: Config) -> QuantizationConfig:
    given = _object("quantization", given.get("quantization")) or given
    algorithms = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
    _check.choice("quant_algo", str(given.get("quant_algo")).upper(), algorithms)
    return _fp8(given)


def _compressed_tensors(given: Config) -> QuantizationConfig:
    if transforms := given.get("transform_config"):
        _check.refuse("transform_config", transforms, "absent, since rotations aren't applied")
    for key in ("expert_sparsity_config", "expert_sparsity"):
        if given.get(key):
            _check.refuse(key, given[key], "absent")
    sparsity = _object("sparsity_config", given.get("sparsity_config"))
    _check.choice("sparsity_config's format", sparsity.get("format") or "dense", ("dense",))
    ranked, activations = [], False
    for group in _object("config_groups", given.get("config_groups")).values():
        group = _object("each of config_groups", group)
        activations |= bool(group.get("input_activations") or group.get("output_activations"))
        if weights := _object("weights", group.get("weights")):
            layout = _compressed_layout(weights, group.get("format") or given.get("format"))
            ranked += [(*target_test(target), layout) for target in _names(group, "targets")]
            _check.integer("the number of targets", len(ranked), 0, MAX_RULES)
    rules = [Rule(target_test(name)[1], None) for name in _names(given, "ignore")]
    rules += [Rule(matches, layout) for _, matches, layout in sorted(ranked, key=lambda one: one[0])]
    wider = ["activations"] * activations + ["KV cache"] * bool(given.get("kv_cache_scheme"))
    return QuantizationConfig("compressed-tensors", rules, wider)


def _compressed_layout(weights: Config, stored_as: Any) -> Layout:
    _check.choice("format", stored_as, PACKINGS)
    _check.choice("the weights' type", kind := weights.get("type", "int"), PACKINGS[stored_as])
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    _check.choice("strategy", strategy, ("tensor", "channel", "group", "block"))
    layout = Layout(
        packing=PACKINGS[stored_as][kind],
        bits=_bits(weights.get("num_bits", 8), (8,) if kind == "float" else (2, 3, 4, 5, 6, 8)),
        rows=None if strategy == "tensor" else 1,
        group=_group(size) if strategy == "group" else None,
        symmetric=bool(weights.get("symmetric", True)),
        reordered=weights.get("actorder") in (True, "group", "dynamic"),
    )
    if weights.get("dynamic") or (kind == "float" and (layout.reordered or not layout.symmetric)):
        _check.refuse("weights", dict(weights), "static, and as floats also symmetric and in order")
    if strategy == "block":
        rows, group = _block("block_structure", weights.get("block_structure"))
        return replace(layout, rows=rows, group=group)
    return layout


def _object(name: str, value: Any) -> Config:
    if not isinstance(value := value or {}, Mapping) or len(value) > MAX_RULES:
        _check.refuse(name, value, f"an object of at most {MAX_RULES} entries")
    return value


def _names(given: Config, key: str) -> list[str]:
    names = given.get(key) or []
    if not isinstance(names, list) or len(names) > MAX_RULES or not all(isinstance(name, str) for name in names):
        _check.refuse(key, names, f"a list of at most {MAX_RULES} names")
    return names


def _bits(bits: Any, allowed: Sequence[int]) -> int:
    if type(bits) is not int or bits not in allowed:
        _check.refuse("bits", bits, " or ".join(map(str, allowed)))
    return bits


def _group(size: Any, name: str = "group_size") -> int | None:
    if type(size) is not int or (size != -1 and (not 0 < size <= 2**24 or size % SMALLEST_GROUP)):
        _check.refuse(name, size, f"-1 or a multiple of {SMALLEST_GROUP}")
    return None if size == -1 else size


def _block(name: str, block: Any) -> tuple[int | None, int | None]:
    if not isinstance(block, list) or len(block) != 2:
        _check.refuse(name, block, "two sizes")
    _check.integer(f"{name}'s rows", block[0], 1, 2**24)
    return block[0], _group(block[1], f"{name}'s columns")


READERS: dict[str, Callable[[Config], QuantizationConfig]] = {  # by quant_method
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
