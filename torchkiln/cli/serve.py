"""`kiln serve`."""

from pathlib import Path

import click

from torchkiln.common.errors import KilnError


@click.command("serve")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--host", default="127.0.0.1", show_default=True, help="Others need --api-key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="[default: 8000]")
@click.option("--api-key", envvar="KILN_API_KEY", metavar="KEY", help="Or set KILN_API_KEY.")
@click.option("--threads", type=int, metavar="N", help="CPU threads.  [default: the usable cores]")
@click.option("--device", metavar="DEVICE", help="Such as cuda:1.  [default: each file's target]")
def command(
    files: list[str],
    host: str,
    port: int,
    api_key: str | None,
    threads: int | None,
    device: str | None,
) -> None:
    """Serve each FILE over HTTP, as a model named by its stem.

    It speaks OpenAI's protocol under /v1, and the Open Inference Protocol under /v2.

    \b
    Examples:
      kiln serve chat.vmfb minilm.vmfb
      KILN_API_KEY=secret kiln serve resnet.vmfb --host 0.0.0.0
    """
    from torchkiln.runtime.extra import library
    from torchkiln.runtime.module import load

    for name in ("starlette", "uvicorn", "python_multipart"):
        library(name, "kiln serve")
    from torchkiln.serve import app
    from torchkiln.serve.admission import is_loopback

    if not (api_key := api_key and api_key.strip()) and not is_loopback(host):
        raise KilnError(f"other machines could reach '{host}'. Add --api-key, or set KILN_API_KEY.")
    paths = {Path(file).stem: file for file in files}
    if len(paths) < len(files):
        raise KilnError("two of the files have the same stem, which names a model. Rename one.")
    with app.listen(host, port) as listener:
        modules = {name: load(file, threads, device=device) for name, file in paths.items()}
        served, place = app.app_for(modules, api_key), f"[{host}]" if ":" in host else host
        click.echo(f"Serving {', '.join(modules)} at http://{place}:{listener.getsockname()[1]}")
        app.run(served, listener)
