"""Where a GGUF file has each weight of a graph, and how to undo what its converter did.

The file's tensors keep their own names, so that a problem names what the user can see. The names
are in checkpoint/gguf/architectures.py. A weight is found in three steps: as a part of a module,
whose rows the converter may have put in another order, and which it may have joined to others.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import GGUF, Config
from stoker.checkpoint.gguf.architectures import ARCHITECTURES, JOINS, NAMES
from stoker.checkpoint.gguf.settings import ROPE_TENSORS
from stoker.checkpoint.quantized import Quantized, Window
from stoker.checkpoint.tensors import Tensor, TensorInfo, TensorSource
from stoker.errors import StartError
from stoker.graph.ops import Fused, Graph, Weight
from stoker.weights import stored
from stoker.weights.formats.scheme import Headers, Scheme, UnusableMatrix
from stoker.weights.stored import StoredWeight

RUNS, SCALE = "weight_runs", "weight_scale"  # see formats/gguf.py
_SUFFIX = re.compile(r"\.(weight|bias)$|$")
_LAYER = re.compile(r"(?:model\.(?:layers|h|encoder\.layer)|mtp\.layers|blk)\.(\d{1,6})\.(.*)")


class _Name(NamedTuple):
    """A tensor's name in the file."""

    block: str  # such as `blk.3.`, or empty
    module: str
    suffix: str

    def __str__(self) -> str:
        return "".join(self)


class _Swap(NamedTuple):
    """From `first` on, a model's index [.., i, j, k] is stored at [.., j, i, k], of these sizes."""

    i: int
    j: int
    k: int = 1
    first: int = 0

    def places(self, indices: NDArray[np.intp]) -> NDArray[np.intp]:
        outer, i, j, k = np.unravel_index(
            (indices - self.first).clip(0), (indices.max() + 1, self.i, self.j, self.k)
        )
        moved = self.first + ((outer * self.j + j) * self.i + i) * self.k + k
        return np.where(indices < self.first, indices, moved)


class GgufWeight(StoredWeight, kw_only=True):
    """Some rows of one of the file's tensors. `weight` describes that whole tensor."""

    part: Weight  # its place in its module, in the model's order of rows
    rows: _Swap | None  # within the module
    first_row: int  # of the module
    heads: _Swap | None  # of the inputs, which come in as many runs

    def name(self, part: str) -> str:
        return _part_name(self.weight.name, part)

    def names(self, part: str) -> list[str]:
        return [] if part == RUNS else [self.name(part)]

    def read(self, tensors: TensorSource, expert: int, window: Window) -> Tensor | Quantized:
        assert isinstance(window.outputs, range)
        rows, first = stored.stored_outputs(self.part, window.outputs), self.first_row
        if self.rows:
            rows = self.rows.places(np.asarray(rows))
        if isinstance(rows, range):
            window = window._replace(
                outputs=range(rows[0] + first, rows[-1] + first + 1, rows.step)
            )
        else:
            window = window._replace(outputs=rows + first)
        if self.heads and self.layout is None:
            whole, runs = self.read_part(tensors, "weight", expert), _runs(self.heads)
            values = whole.array[window.rows]
            ordered = values.reshape(len(values), len(runs), -1).take(runs, axis=1)
            return Tensor(whole.dtype, ordered.reshape(values.shape)[:, window.columns()])
        found = self.read_rows(tensors, expert, window)
        if isinstance(found, Tensor) and self.weight.name.endswith(".ssm_a"):
            return _a_log(self.weight.name, found)
        return found

    def read_part(self, tensors: TensorSource, part: str, expert: int) -> Tensor:
        if part == RUNS and self.heads:
            return Tensor("int32", _runs(self.heads))
        return super().read_part(tensors, part, expert)


class GgufLayout:
    """Holds a graph against the tensors of a GGUF file."""

    def __init__(self, graph: Graph, config: Config, tensors: Mapping[str, TensorInfo]) -> None:
        section = config.section(GGUF)
        if section.text("architecture") not in ARCHITECTURES:
            raise section.invalid("architecture", f"one of {', '.join(ARCHITECTURES)}")
        self._architecture = ARCHITECTURES[section.text("architecture")]
        self._names = {**NAMES, **self._architecture.names}
        self._config, self._tensors = config, tensors
        self._draft_block = f"blk.{config.count('num_hidden_layers')}."
        modules: defaultdict[str, dict[Weight, Weight]] = defaultdict(dict)
        for weight in graph.weights:
            known = (x for x in stored.spellings(weight, "model.") if self._choices(x.name))
            spelling = next(known, weight)
            modules[spelling.name][weight] = spelling
        self._places: dict[Weight, tuple[_Name, Weight]] = {}
        for module, parts in modules.items():
            self._places |= self._place(module, parts)
        # The rows of each module, whether the file has it alone or joined.
        self._sizes = {str(name): stored.stored_shape(x)[0] for name, x in self._places.values()}

    def origin(self, weight: Weight, schemes: Sequence[Scheme]) -> StoredWeight | None:
        """None for a weight that has a default, and no tensor."""
        name, part = self._places[weight]
        tensor, first_row, num_rows = self._joined(name)
        if (found := self._tensors.get(tensor)) is None and weight.default is not None:
            return None
        # With no offset: a norm that multiplies by 1 + weight is stored with the 1.
        whole = Weight(tensor, (num_rows, *weight.shape[1:]), weight.experts)
        if found and not weight.experts and _is_reshaped(found.shape, whole.shape):
            whole = replace(whole, stored_as=found.shape)
        heads = self._value_heads() if name[1:] == ("ssm_out", ".weight") else None
        headers = self._headers(whole, heads)
        scheme = next((each for each in schemes if each.marks(headers)), None)
        try:
            way = stored.quantized(whole, scheme, headers) if scheme else stored.plain(whole, found)
        except UnusableMatrix as error:
            raise StartError(f"{tensor} {error}.") from error
        rows = self._row_order(name.module)
        return GgufWeight(**vars(way), part=part, rows=rows, first_row=first_row, heads=heads)

    def is_idle(self, name: str, harmless: re.Pattern[str]) -> bool:
        """Whether a tensor may go unread, by a graph's patterns for transformers' names."""
        return name in ROPE_TENSORS or any(map(harmless.match, self._original_names(name)))

    def _original_names(self, name: str) -> Iterator[str]:
        has_draft = self._config.values.get("num_nextn_predict_layers")
        if has_draft and name.startswith(self._draft_block):
            yield from (f"mtp.{name}", name.replace("blk", "model.layers", 1))
            return
        yield name
        layer = _LAYER.fullmatch(name)
        module, _, suffix = (layer[2] if layer else name).rpartition(".")
        for original in (key for key, value in self._names.items() if value == module):
            yield (
                f"model.layers.{layer[1]}.{original}.{suffix}" if layer else f"{original}.{suffix}"
            )

    def _choices(self, name: str) -> list[list[_Name]]:
        """Each way in which a file may have a module, with a name for each of its parts."""
        module = _SUFFIX.sub("", name)
        suffix, block = name[len(module) :], self._draft_block if name.startswith("mtp.") else ""
        if module not in self._names and (layer := _LAYER.fullmatch(module)):
            block, module = block or f"blk.{layer[1]}.", layer[2]
        choices = self._names[module].split("|") if module in self._names else []
        return [[_Name(block, each, suffix) for each in choice.split()] for choice in choices]

    def _place(
        self, module: str, parts: Mapping[Weight, Weight]
    ) -> dict[Weight, tuple[_Name, Weight]]:
        """For the weights that transformers has in one tensor, each given with its spelling."""
        choices = self._choices(module) or [[_Name("", module, "")]]
        names = next((each for each in choices if self._is_there(each[0])), choices[0])
        if len(names) == 1:
            return {weight: (names[0], spelling) for weight, spelling in parts.items()}
        places: dict[Weight, tuple[_Name, Weight]] = {}
        in_order = sorted(parts, key=lambda weight: weight.within.start if weight.within else 0)
        for name in dict.fromkeys(names):
            weights = [weight for weight, at in zip(in_order, names, strict=True) if at == name]
            sizes = [weight.shape[0] for weight in weights]
            for number, weight in enumerate(weights):
                within = Fused(sum(sizes[:number]), sizes[number], sum(sizes))
                places[weight] = name, replace(weight, within=within)
        return places

    def _is_there(self, name: _Name) -> bool:
        return any(str(each) in self._tensors for each in (name, *_joins(name)))

    def _joined(self, name: _Name) -> tuple[str, int, int]:
        """The tensor that has a module, the module's first row there, and the number of all."""
        join = next((each for each in (name, *_joins(name)) if str(each) in self._tensors), name)
        members = JOINS[join.module] if join != name else [name.module]
        sizes = [self._sizes.get(str(name._replace(module=each)), 0) for each in members]
        return str(join), sum(sizes[: members.index(name.module)]), sum(sizes)

    def _headers(self, whole: Weight, heads: _Swap | None) -> Headers:
        def header(part: str) -> TensorInfo | None:
            if part == RUNS:
                return heads and TensorInfo("int32", (heads.i * heads.j,))
            name = _part_name(whole.name, part)
            if part == SCALE and name in self._sizes:  # the graph multiplies by it
                return None
            found = self._tensors.get(name)
            return found and TensorInfo(found.dtype, found.shape[bool(whole.experts) :])

        return header

    def _row_order(self, module: str) -> _Swap | None:
        count = self._config.count
        if self._architecture.order == "rope_pairs" and module in ("attn_q", "attn_k"):
            return _Swap(2, count("head_dim") // 2)  # a pair are neighbours, not half a head apart
        if (heads := self._value_heads()) is None:
            return None
        values = heads._replace(k=count("linear_value_head_dim"))
        after_keys = values._replace(first=2 * heads.i * count("linear_key_head_dim"))
        return {
            **dict.fromkeys(["ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt.bias"], heads),
            **dict.fromkeys(["attn_qkv", "ssm_conv1d"], after_keys),
            "attn_gate": values,
        }.get(module)

    def _value_heads(self) -> _Swap | None:
        """The key heads take turns, so that stored value head `h` has key head `h % key_heads`."""
        if self._architecture.order != "value_heads":
            return None
        keys, values = (self._config.count(f"linear_num_{x}_heads") for x in ("key", "value"))
        return _Swap(keys, values // keys) if 1 < keys < values else None


def _joins(name: _Name) -> list[_Name]:
    return [name._replace(module=join) for join in JOINS if name.module in JOINS[join]]


def _runs(heads: _Swap) -> NDArray[np.int32]:
    return heads.places(np.arange(heads.i * heads.j)).astype(np.int32)


def _part_name(name: str, part: str) -> str:
    return name.removesuffix(".weight") + ".scale" if part == SCALE else name


def _is_reshaped(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Axes of 1 come and go, and a vector may be cut into its groups."""
    if len(shape) == 1:
        return len(found) == 2 and found[0] * found[1] == shape[0]
    return found != shape and [n for n in found if n != 1] == [n for n in shape if n != 1]


def _a_log(name: str, decay: Tensor) -> Tensor:
    """The file has `-exp(A_log)`."""
    rates = -decay.float32().astype(np.float64)
    if not np.all(rates >= 0):
        raise StartError(f"{name} must be negative, as it is -exp(A_log): convert the model again.")
    tiny = np.finfo(np.float32).tiny
    return Tensor("float32", np.log(np.maximum(rates, tiny)).astype(np.float32))
