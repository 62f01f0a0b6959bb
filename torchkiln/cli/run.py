"""`kiln run`."""

import os
from typing import Any

import click

from torchkiln.cli.arrays import holds_arrays, read_arrays
from torchkiln.cli.options import entry_option, load_module, module_options
from torchkiln.cli.raw_inputs import run_task
from torchkiln.cli.terminal import print_table
from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.files import (
    check_not_an_input,
    check_writable,
    has_content,
    refusal_to_replace,
    replacing,
)


def _gather(arguments: list[str], names: list[str]) -> dict[str, Any]:
    named: list[tuple[str, Any]] = []
    unnamed = []
    for argument in arguments:
        name, _, path = argument.partition("=")
        is_named = bool(path) and not os.path.exists(argument)
        content = read_arrays(path if is_named else argument)
        if is_named and isinstance(content, dict):
            if len(content) != 1 and name not in content:
                raise KilnError(f"{path} holds {len(content)} arrays, and none is named '{name}'.")
            content = content.get(name, next(iter(content.values())))
        if not isinstance(content, dict):
            named += [(name, content)] if is_named else []
            unnamed += [] if is_named else [content]
        elif all(key.startswith("arr_") and key not in names for key in content):
            unnamed += content.values()
        else:
            named += content.items()
    given = dict(named)
    if len(given) < len(named):
        raise KilnError("an input was given twice.")
    for name in given.keys() - set(names):
        raise KilnError(f"the module has no input '{name}'. {did_you_mean(name, names)}")
    rest = [name for name in names if name not in given]
    if len(unnamed) > len(rest):
        raise KilnError(
            f"got {len(given) + len(unnamed)} inputs, but the module takes "
            f"{', '.join(names) or 'none'}."
        )
    return given | dict(zip(rest, unnamed))


def _check_destination(path: str, arguments: list[str]) -> None:
    check_writable(path)
    check_not_an_input(path, [*arguments, *(x.partition("=")[2] for x in arguments)])
    if has_content(path) and not holds_arrays(path):
        raise refusal_to_replace(path, "a .npy or .npz file")


def _write(path: str, results: dict[str, Any]) -> None:
    import zipfile

    import numpy as np

    # NumPy's format has no bf16.
    arrays = {
        name: x.astype(np.float32) if x.dtype.name == "bfloat16" else x
        for name, x in results.items()
    }
    with replacing(path) as temporary, temporary.open("wb") as file:
        if not path.lower().endswith(".npz"):
            np.save(file, *arrays.values())
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


@click.command("run")
@module_options
@click.argument("inputs", nargs=-1)
@click.option(
    "-i",
    "--input",
    "more",
    multiple=True,
    metavar="[NAME=]FILE",
    help="Another way to give an input.",
)
@click.option(
    "-o", "--output", metavar="FILE", help="A .npy for one output, or a .npz for any number."
)
@click.option("--text", "texts", multiple=True, metavar="TEXT", help="One to embed or classify.")
@click.option(
    "--pair", "pairs", multiple=True, metavar="TEXT", help="One to classify after --text."
)
@click.option("--image", "images", multiple=True, metavar="FILE", help="One to classify.")
@click.option("--prompt-name", metavar="NAME", help="The checkpoint's prompt to embed with.")
@click.option("--truncation", is_flag=True, help="Classify as much of a long text as fits.")
@entry_option
def command(
    inputs: list[str],
    more: list[str],
    output: str | None,
    entry: str,
    texts: list[str],
    pairs: list[str],
    images: list[str],
    prompt_name: str | None,
    truncation: bool,
    **where: Any,
) -> None:
    """Run FILE on INPUTS: .npy files in order or as NAME=FILE, or a .npz of named arrays.

    \b
    Examples:
      kiln run model.vmfb x.npy -o y.npy
      kiln run minilm.vmfb tokens.npz -o outputs.npz
      kiln run minilm.vmfb --text "A first text" --text "Another" -o embeddings.npy
      kiln run resnet.vmfb --image cat.jpg
    """
    import numpy as np

    from torchkiln.runtime.call.arguments import complete
    from torchkiln.runtime.module import entry_of
    from torchkiln.verify.samples import result_names

    if texts or pairs or images or prompt_name or truncation:
        if inputs or more or entry != "main":
            raise click.UsageError("--text and --image go without arrays, and without --entry.")
        if output:
            _check_destination(output, [where["file"], where["weights"] or "", *images])
        raw = texts, pairs, images, prompt_name
        results = run_task(load_module(**where), *raw, truncation=truncation, is_saved=bool(output))
        return _write(output, results) if output else None
    function = entry_of(load_module(**where), entry)
    names = result_names(function.signature)
    if output:
        _check_destination(output, [where["file"], where["weights"] or "", *inputs, *more])
        if len(names) != 1 and not output.lower().endswith(".npz"):
            raise KilnError(f"the module has {len(names)} outputs. Write them to a .npz file.")
    given = _gather([*inputs, *more], [spec.name for spec in function.signature.inputs])
    values = complete(
        function.signature, [given.get(spec.name) for spec in function.signature.inputs]
    )
    results = dict(zip(names, function.run(values)[0]))
    if output:
        _write(output, results)
    previews = (
        np.array2string(x.ravel(), threshold=6, precision=4, max_line_width=200)
        for x in results.values()
    )
    shapes = (f"{'x'.join(map(str, x.shape)) or 'scalar'} {x.dtype}" for x in results.values())
    print_table(list(zip(results, shapes, previews)))
