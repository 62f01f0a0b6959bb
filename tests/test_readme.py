"""The snippets in the README and the docs, run as a reader would."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from torchkiln.cli import kiln

ROOT = Path(__file__).parents[1]


def snippets(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S
    )


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python_snippets_run_in_order(page, tmp_path):
    (tmp_path / "snippets.py").write_text("\n".join(snippets(page, "python")), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "snippets.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert list(tmp_path.glob("*.vmfb"))


def test_every_documented_command_parses():
    pages = ["README.md", *(path.relative_to(ROOT) for path in ROOT.glob("docs/*.md"))]
    lines = [line for page in pages for text in snippets(page, "sh") for line in text.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("kiln ")]
    assert len(commands) > 10
    for name, *arguments in commands:
        command = kiln.commands[name]
        command.make_parser(click.Context(command)).parse_args(arguments)


def test_every_option_is_documented():
    manual = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    options = {max(x.opts, key=len) for command in kiln.commands.values() for x in command.params}
    assert {
        option for option in options if option.startswith("--") and option not in manual
    } == set()
