"""`Module.embed` and `Module.classify`."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.signature import distinct_names
from torchkiln.common.task import EMBED, IDS, MASK, TYPES, Task
from torchkiln.runtime.call.entry import EntryPoint
from torchkiln.runtime.format.archive import Archive
from torchkiln.runtime.generation.text import load_tokenizer, require_unicode
from torchkiln.runtime.tasks.batching import Batcher, Item, extents_of
from torchkiln.runtime.tasks.images import pixels_of, read_image

_TEXTS_AT_ONCE, _IMAGES_AT_ONCE = 4096, 64  # That are held as tokens or pixels.


def task_of(archive: Archive, name: str) -> Task:
    task = archive.metadata.task
    if task is None or task.name != name:
        raise KilnError(f"this module cannot {name} raw input. Compile it with --task {name}.")
    if task.lacks:
        raise KilnError(f"this module takes only tensors, since {task.lacks}.")
    return task


def is_one_item(items: Any) -> bool:
    is_image = isinstance(items, np.ndarray) and items.dtype == np.uint8 and items.ndim < 4
    is_whole = isinstance(items, str | bytes | Mapping) or hasattr(items, "read")
    return is_image or is_whole or not isinstance(items, Iterable)


class TaskRunner:
    def __init__(self, task: Task, archive: Archive, entry: EntryPoint) -> None:
        self.task, self._archive, self._signature = task, archive, entry.signature
        pad = task.text.pad_token if task.text else None
        has_mask = any(x.name == MASK for x in entry.signature.inputs)
        fills = {IDS: pad} if pad is not None and has_mask else None
        self.batcher = Batcher(entry, fills, archive.metadata.target == "cpu")

    def rows(
        self, items: Iterable[Any], prompt_name: str | None = None, *, truncation: bool = False
    ) -> np.ndarray:
        chunks = (self.prepared(x, prompt_name, truncation=truncation) for x in self._chunks(items))
        found = list(map(self.batcher.run, chunks))
        return np.concatenate(found) if found else self.batcher.run([])

    def _chunks(self, items: Iterable[Any]) -> Iterator[list[Any]]:
        rest, count = iter(items), _TEXTS_AT_ONCE if self.task.text else _IMAGES_AT_ONCE
        return iter(lambda: list(itertools.islice(rest, count)), [])

    def prepared(
        self, items: Sequence[Any], prompt_name: str | None = None, *, truncation: bool = False
    ) -> list[Item]:
        """Checks the items, and converts them to what the batcher takes."""
        if settings := self.task.image:
            name = self._signature.inputs[0].name
            return [{name: pixels_of(read_image(item), settings)} for item in items]
        if self.task.name == EMBED:  # An embedding is defined as that of the truncated text.
            prompt = self._prompt(prompt_name)
            encodings = self._tokenizer.encode_batch_fast([prompt + _text(x) for x in items])
            return list(map(self._tokens, encodings))
        return list(map(self._tokens, self._encoded(list(map(_pair, items)), truncation)))

    def _encoded(self, groups: Sequence[Sequence[str]], truncation: bool) -> Iterator[Any]:
        """Encodes texts and pairs."""
        # The empty text gives the second one its type ids.
        alone = [y for first, *rest in groups for y in (first, *(("", x) for x in rest))]
        parts = iter(self._tokenizer.encode_batch_fast(alone, add_special_tokens=False))
        return (self._joined([next(parts) for _ in x], truncation) for x in groups)

    def _joined(self, parts: Sequence[Any], truncation: bool) -> Any:
        """Adds the special tokens to the encoding of a text, or to those of a pair.

        Given a long pair, `tokenizers` would join each overflowing part of one text with each part
        of the other. So each is first cut to the limit by itself.
        """
        assert self.task.text
        tokenizer, most = self._tokenizer, self.task.text.most_tokens
        lengths = [sum(map(len, [x, *x.overflowing])) for x in parts]
        count = sum(lengths) + tokenizer.num_special_tokens_to_add(len(parts) == 2)
        if most and count > most and not truncation:
            raise KilnError(
                f"an item has {count} tokens, and the model reads at most {most}. Split it, or "
                "drop the rest with truncation=True, which is --truncation for kiln run."
            )
        if most and lengths[0] > lengths[-1] >= most:  # The longer text keeps any odd token.
            parts[1].truncate(most - 1, direction=self.task.text.truncation_side)
        return tokenizer.post_process(*parts)

    def _prompt(self, name: str | None) -> str:
        assert self.task.text
        prompts = self.task.text.prompts
        if name is not None and name not in prompts:
            raise KilnError(f"the model has no prompt '{name}'. {did_you_mean(str(name), prompts)}")
        return self.task.text.default_prompt if name is None else prompts[name]

    @functools.cached_property
    def _tokenizer(self) -> Any:
        tokenizer, settings = load_tokenizer(self._archive.tokenizer_reader()), self.task.text
        if settings and settings.most_tokens:
            tokenizer.enable_truncation(settings.most_tokens, direction=settings.truncation_side)
        return tokenizer

    def _tokens(self, encoding: Any) -> Item:
        assert self.task.text
        ids, most = np.array(encoding.ids, np.int64), extents_of(self._signature, 1)[1]
        if not ids.size:
            raise KilnError("a text has no tokens. Leave out the empty ones.")
        if most is not None and ids.size > most:
            raise KilnError(
                f"a text has {ids.size} tokens, and the module was compiled for at most {most}. "
                "Shorten it, or compile the model without --input and --dynamic."
            )
        types = np.array(encoding.type_ids, np.int64) * self.task.text.has_types
        if types.any() and all(x.name != TYPES for x in self._signature.inputs):
            raise KilnError(f"this text needs {TYPES}. Compile the model with that input.")
        return {IDS: ids, MASK: np.ones_like(ids), TYPES: types}

    def scores(self, logits: np.ndarray) -> np.ndarray:
        wide = logits.astype(np.float64)
        if self.task.activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -wide))
        if self.task.activation == "softmax":
            return np.exp(wide - np.logaddexp.reduce(wide, -1, keepdims=True))
        return wide

    def labelled(self, logits: np.ndarray) -> dict[str, float]:
        """Two classes may share a label. Then the less likely one gets a number after it."""
        order = np.argsort(-logits, kind="stable")
        labels = distinct_names([self.task.labels[x] for x in order])
        return dict(zip(labels, self.scores(logits)[order].tolist()))


def _text(item: Any) -> str:
    if not isinstance(item, str):
        raise KilnError(
            f"this model takes texts, and each must be a str, not {type(item).__name__}."
        )
    return require_unicode(item)


def _pair(item: Any) -> list[str]:
    if isinstance(item, Mapping) and item.keys() in ({"text"}, {"text", "text_pair"}):
        item = [item["text"], item["text_pair"]] if len(item) == 2 else item["text"]
    is_pair = isinstance(item, list | tuple | np.ndarray) and len(item) == 2
    first, *second = map(_text, item if is_pair else [item])
    return [first, *filter(None, second)]  # A pipeline takes an empty second text as none.
