"""`kiln run --text` and `--image`."""

import json
from collections.abc import Sequence
from typing import Any

import click

from torchkiln.cli.terminal import print_table
from torchkiln.common.errors import KilnError
from torchkiln.common.task import CLASSIFY, EMBED

_SHOWN_LABELS = 5


def run_task(
    module: Any,
    texts: Sequence[str],
    pairs: Sequence[str],
    images: Sequence[str],
    prompt_name: str | None,
    *,
    truncation: bool,
    is_saved: bool,
) -> dict[str, Any]:
    """Prints the results. Returns the embeddings, or the scores in the order of the labels."""
    from torchkiln.runtime.module import runner_of

    name = (module.info["task"] or {}).get("name", CLASSIFY if images or pairs else EMBED)
    runner = runner_of(module, name)
    given, others = (texts, images) if runner.task.text else (images, [*texts, *pairs])
    if others or not given:
        raise KilnError(f"this module takes only --{runner.task.takes}.")
    if pairs if name == EMBED else prompt_name:
        raise KilnError(
            "--pair is for modules that classify, and --prompt-name for those that embed."
        )
    if pairs and len(texts) not in (1, len(pairs)):
        raise KilnError("give one --text for all the pairs, or one for each.")
    items = list(zip([*texts] * len(pairs), pairs)) if pairs else given
    rows = runner.rows(items, prompt_name, truncation=truncation)
    if name == EMBED:
        for row in () if is_saved else rows:
            click.echo(json.dumps([float(str(x)) for x in row]))
        return {"sentence_embedding": rows}
    print_table(
        [
            ("" if place else " ".join(item.split())[:40], f"{score:.4f}", label)
            for item, row in zip(pairs or given, rows)
            for place, (label, score) in enumerate([*runner.labelled(row).items()][:_SHOWN_LABELS])
        ]
    )
    return {"scores": runner.scores(rows).astype(rows.dtype)}
