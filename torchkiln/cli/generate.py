"""`kiln generate`."""

import contextlib
import json
import sys
from typing import Any

import click

from torchkiln.cli.options import load_module, module_options
from torchkiln.cli.terminal import complain
from torchkiln.common.errors import KilnError
from torchkiln.common.files import read_bytes
from torchkiln.common.generation import Generation


@click.command("generate")
@module_options
@click.argument("prompt", required=False)
@click.option("--audio", metavar="FILE", help="Speech to transcribe.")
@click.option("--max-new-tokens", type=int, metavar="N", help="Stop after so many tokens.")
@click.option("--temperature", type=float, metavar="T", help="0 takes the likeliest token.")
@click.option("--top-k", type=int, metavar="K", help="Sample among the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Sample within this much probability.")
@click.option("--seed", type=int, metavar="N", help="Sample the same way each time.")
@click.option("--stop", multiple=True, metavar="TEXT", help="Also stop before this text.")
@click.option("--min-p", type=float, metavar="P", help="Sample tokens this likely beside the best.")
@click.option("--num-beams", type=int, metavar="N", help="Search with so many beams.")
@click.option("--repetition-penalty", type=float, metavar="P", help="1 is no penalty.")
@click.option("--schema", metavar="FILE", help="A JSON schema that the reply must satisfy.")
@click.option("--tools", metavar="FILE", help="A JSON list of functions that the model may call.")
@click.option("--template", metavar="JSON", help="Further variables for the chat template.")
@click.option("--logprobs", type=int, metavar="N", help="Then print log-probabilities, as JSON.")
@click.option("--language", metavar="CODE", help="Of the speech, such as fr.")
def command(
    prompt: str | None,
    audio: str | None,
    stop: tuple[str, ...],
    schema: str | None,
    tools: str | None,
    template: str | None,
    file: str,
    threads: int | None,
    device: str | None,
    weights: str | None,
    no_check_weights: bool,
    **options: Any,
) -> None:
    """Answer PROMPT, or transcribe audio, with a FILE compiled with --task generate.

    With no PROMPT it chats on a terminal, and otherwise reads the prompt from standard input.
    An option that is left out comes from the checkpoint's generation config.

    \b
    Examples:
      kiln generate chat.vmfb "Why is the sky blue?"
      kiln generate asr.vmfb --audio talk.wav
    """
    from torchkiln.runtime.generation.audio import read_audio
    from torchkiln.runtime.generation.request import request_for
    from torchkiln.runtime.module import generator_of

    if prompt is not None and audio is not None:
        raise click.UsageError("give a PROMPT or --audio, not both.")
    module = load_module(file, threads, device, weights, no_check_weights)
    generation = generator_of(module).generation
    options |= {
        "stop": stop or None,
        "schema": schema and _parsed(read_bytes(schema), schema),
        "tools": tools and _parsed(read_bytes(tools), tools),
        "template": template and _parsed(template, "--template"),
    }
    request_for(generation, **options)  # A chat should not start with a bad option.
    if generation.speech and audio is not None:
        samples = read_audio(audio, generation.speech.sampling_rate)
        _stream(module.generate(samples, **options), [], strips=True)
    elif generation.speech:
        raise KilnError(f"{file} transcribes speech. Add --audio FILE, and no prompt.")
    elif audio is not None:
        raise KilnError(f"{file} takes text, not audio. Give it a prompt.")
    elif prompt is None and sys.stdin.isatty():
        _chat(module, generation, options)
    else:
        text = _piped() if prompt is None else prompt
        _stream(module.generate(_turn(generation, [], text), **options), [])


def _parsed(text: str | bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{name} is not valid JSON: {error}.") from None


def _piped() -> str:
    try:
        with click.open_file("-", encoding="utf-8-sig") as stream:
            return stream.read().rstrip("\n")
    except UnicodeDecodeError:
        raise KilnError("the prompt on standard input is not UTF-8. Convert it first.") from None


def _turn(generation: Generation, history: list[dict[str, str]], text: str) -> Any:
    if not text.strip():
        raise KilnError("the prompt is empty. Give it as an argument, or on standard input.")
    return [*history, {"role": "user", "content": text}] if generation.chat_template else text


def _stream(reply: Any, said: list[str], *, strips: bool = False) -> None:
    try:
        for piece in reply:
            click.echo(piece.lstrip() if strips and not said else piece, nl=False)
            said.append(piece)
    finally:
        click.echo()
    for token in reply.logprobs or ():
        click.echo(json.dumps(token))


def _chat(module: Any, generation: Generation, options: dict[str, Any]) -> None:
    from torchkiln.runtime.generation.decode_loop import ContextFull

    click.echo("Ctrl-C stops a reply, and Ctrl-D leaves.", err=True)
    history: list[dict[str, str]] = []
    while True:
        click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            click.echo(err=True)
            return
        if not line.strip():
            continue
        prompt, said = _turn(generation, history, line.strip()), list[str]()
        try:
            with contextlib.suppress(KeyboardInterrupt):
                _stream(module.generate(prompt, **options), said)
        except ContextFull as error:
            complain(f"{error} The chat starts afresh.")
            history = []
            continue
        if generation.chat_template:
            history = [*prompt, {"role": "assistant", "content": "".join(said)}]
