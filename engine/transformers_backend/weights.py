"""Parameters that look like ordinary tensors to a model's code, and find out from their first use how to be kept.

One that is multiplied by, or looked up in, is packed for our kernels just as it is stored. Any other use makes it a
plain tensor on the device. One that is never used, such as a vision tower's beside a text model, is never read.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from engine.kernels.interface import Kernels, Matrix
from engine.kernels.rounding import linear_weight
from engine.kernels.weights import QuantizedWeight
from engine.models.layers.rounding import Role, Rounding
from engine.transformers_backend.quantized import StandIns

METADATA = {"dtype", "device", "shape", "ndim", "requires_grad", "size", "dim", "numel", "is_floating_point", "__len__"}
ROUTER_RATIO = 8  # a matrix with so many more inputs than outputs may choose experts, and isn't quantized


def guess_role(shape: Sequence[int], vocabulary: Collection[int]) -> Role:
    """Returns the role of a matrix or a stack of them, which a model of transformers doesn't state."""
    outputs, inputs = shape[-2:]
    return "vocabulary" if outputs in vocabulary else "exact" if ROUTER_RATIO * outputs < inputs else "ordinary"


class Storage(NamedTuple):
    """How a model's weights are to be kept: for which kernels, whether packed, and how rounded."""

    kernels: Kernels
    packs: bool  # otherwise torch's own products are the fastest
    rounding: Rounding
    vocabulary: tuple[int, int]  # the rows of the head, and of the embedding
    stand_ins: StandIns | None  # if the checkpoint is quantized

    def quantized(self, stored: Tensor) -> QuantizedWeight | None:
        """Returns the quantized matrix that a stored tensor stands in for, if it does."""
        return self.stand_ins.read(stored) if self.stand_ins and stored in self.stand_ins else None


class Weight(Tensor):
    """A tensor that stands in for a parameter, and routes its products and look-ups through our kernels.

    One of `stored`, `matrix`, `experts` and `plain` holds the values. Its own memory is one NaN, so a use that bypasses
    `__torch_function__` fails the probe.
    """

    storage_rule: Storage
    stored: Tensor | None = None
    matrix: Matrix | None = None
    transposed = False  # the matrix was packed from [inputs, outputs]
    experts: "list[Weight] | None" = None
    plain: Tensor | None = None

    @classmethod
    def of(cls, stored: Tensor, rule: Storage) -> "Weight":
        kernels = rule.kernels
        weight = (
            torch.full((), torch.nan, dtype=kernels.dtype, device=kernels.device).expand(stored.shape).as_subclass(cls)
        )
        weight.stored, weight.storage_rule = stored, rule
        return weight

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if (result := cls._through_kernels(func, args, kwargs or {})) is not None:
                return result
            name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
            if name not in METADATA:
                args, kwargs = tree_map_only(cls, cls.widened, (args, kwargs))
            return func(*args, **kwargs or {})

    @staticmethod
    def _through_kernels(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Runs a torch function with our kernels, or returns None if they don't cover this call."""
        match func, args:
            case functional.linear, (x, Weight() as weight, *bias) if not kwargs:
                return weight._multiply(x, *bias, transposed=False)
            case torch.addmm, (bias, x, Weight() as weight) if not kwargs:
                return weight._multiply(x, bias, transposed=True)
            case Tensor.__matmul__ | Tensor.matmul | torch.matmul, (x, Weight() as weight):
                return weight._multiply(x, transposed=True)
            case functional.embedding, (ids, Weight() as weight) if kwargs.get("max_norm") is None:
                return weight._look_up(ids)
            case Tensor.__getitem__, (Weight() as weight, int() | Tensor(ndim=0) as index) if weight.ndim == 3:
                return weight._expert(int(index))
        return None

    def widened(self) -> Tensor:
        """Returns the values as a plain tensor on the device, and keeps them that way from then on."""
        if self.plain is None:
            kernels = self.storage_rule.kernels
            if self.experts is not None:
                self.plain = torch.stack([expert.widened() for expert in self.experts])
            elif self.matrix is not None:
                rows = self._rows(torch.arange(self.shape[self.transposed], device=kernels.device))
                self.plain = rows.T.contiguous() if self.transposed else rows
            elif self.stored is not None:
                quantized = self.storage_rule.quantized(self.stored)
                self.plain = (quantized.dequantize() if quantized else self.stored).to(
                    kernels.device, kernels.dtype, copy=True
                )
            self.stored = self.matrix = self.experts = None
        assert self.plain is not None
        return self.plain

    def pack(self, transposed: bool) -> Matrix | None:
        """Returns the matrix packed for our kernels, or None if it is, or must be, kept in another way."""
        rule = self.storage_rule
        if self.stored is not None and (quantized := rule.quantized(self.stored)):
            if transposed:
                return None
            self.matrix, self.stored = rule.kernels.pack(quantized), None
        elif self.stored is not None and self.stored.ndim == 2 and rule.packs:
            weight, self.stored, self.transposed = self.stored.T if transposed else self.stored, None, transposed
            quantization = rule.rounding.scheme(guess_role(weight.shape, rule.vocabulary))
            self.matrix = rule.kernels.pack(linear_weight(weight, quantization, rule.kernels.device))
        return self.matrix if self.transposed == transposed else None

    def _multiply(self, x: Tensor, bias: Tensor | None = None, *, transposed: bool) -> Tensor | None:
        kernels = self.storage_rule.kernels
        if type(x) is not Tensor or x.dtype != kernels.dtype or (matrix := self.pack(transposed)) is None:
            return None
        outputs, inputs = self.shape[transposed], self.shape[not transposed]
        if x.shape[-1] != inputs:  # the kernels check nothing
            raise ValueError(f"Rows of {x.shape[-1]} can't be multiplied by a matrix of {inputs} inputs.")
        out = x.new_empty(*x.shape[:-1], outputs)
        if out.numel():
            kernels.linear(x.reshape(-1, inputs).contiguous(), matrix, out.view(-1, outputs))
        return out if bias is None else out.add_(bias.widened() if isinstance(bias, Weight) else bias)

    def _look_up(self, ids: Tensor) -> Tensor | None:
        if self.pack(transposed=False) is None:
            return None
        if ids.device.type == "cpu" and not 0 <= ids.min() <= ids.max() < len(self):
            raise IndexError(f"An embedding of {len(self)} rows has none at {int(ids.min())} or {int(ids.max())}.")
        return self._rows(ids.flatten()).view(*ids.shape, -1)

    def _rows(self, ids: Tensor) -> Tensor:
        kernels = self.storage_rule.kernels
        out = torch.empty(len(ids), self.shape[not self.transposed], dtype=kernels.dtype, device=kernels.device)
        assert self.matrix is not None
        kernels.embed(ids.int().contiguous(), self.matrix, out)
        return out

    def _expert(self, index: int) -> Tensor | None:
        """Returns one expert's matrix as a `Weight` of its own, or None if the experts stay one tensor."""
        if self.stored is not None and self.storage_rule.packs:
            self.experts, self.stored = [Weight.of(one, self.storage_rule) for one in self.stored], None
        return self.experts[index] if self.experts else None


class TransientWeight(Weight):
    """A `Weight` that keeps only its stored values. Each use gets a new `Weight`, which is dropped afterwards."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda one: Weight.of(one.stored, one.storage_rule), (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def transient_weights(model: nn.Module, rule: Storage) -> Iterator[None]:
    """Lets a model run in a wider dtype with memory for one parameter at a time, and then puts its own back."""
    parameters = _parameters(model)
    wrap_parameters(model, rule, None, TransientWeight)
    try:
        yield
    finally:
        for module, name, parameter in parameters:
            module._parameters[name] = parameter


def wrap_parameters(
    model: nn.Module, rule: Storage, narrow_to: torch.dtype | None, kind: type[Weight] = Weight
) -> None:
    """Puts a `Weight` in the place of each parameter. Tied ones stay tied."""
    wrapped: dict[Tensor, Weight] = {}
    for module, name, parameter in _parameters(model):
        if parameter.is_floating_point() and parameter not in wrapped:
            stands_in = rule.stand_ins and parameter in rule.stand_ins
            wrapped[parameter] = kind.of(parameter.data.to(dtype=None if stands_in else narrow_to), rule)
        module._parameters[name] = wrapped.get(parameter, parameter.data.to(rule.kernels.device))


def finalize_parameters(model: nn.Module) -> None:
    """Unwraps the weights that became plain tensors, and packs the experts that the probe didn't choose.

    Call it once the model has run.
    """
    for module, name, weight in _parameters(model):
        if not isinstance(weight, Weight):
            continue
        if weight.plain is not None:
            module._parameters[name] = weight.plain
        if (chosen := next((one for one in weight.experts or () if one.matrix), None)) is not None:
            for expert in weight.experts or ():
                expert.pack(chosen.transposed)


def _parameters(model: nn.Module) -> list[tuple[Any, str, Tensor]]:
    return [(one, name, p) for one in model.modules() for name, p in one._parameters.items() if p is not None]
