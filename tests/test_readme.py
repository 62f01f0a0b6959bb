"""The snippets in the README and the docs, run as a reader would."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
import torch
import torch.nn.functional as F
from support.helpers import check
from support.machines import kernels_of

import torchkiln
from torchkiln import passes
from torchkiln.cli import kiln
from torchkiln.ir.rewrite import Pass
from torchkiln.passes.torch_to_kiln import elementwise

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


def test_the_new_operator_in_the_manual_is_converted(monkeypatch):
    formula, *_ = snippets("docs/adding-an-operator.md", "python")
    step = Pass("new", "")
    exec(formula, vars(elementwise) | {"PASS": step})
    assert not step.op_names & passes.CONVERTED_OPS
    monkeypatch.setattr(passes, "TORCH_TO_KILN", (step, *passes.TORCH_TO_KILN))
    monkeypatch.setattr(passes, "CONVERTED_OPS", passes.CONVERTED_OPS | step.op_names)
    x = torch.tensor([-2, -0.5, 0.3, 0.5, 0.6, torch.nan])
    module = check(lambda x: (F.hardshrink(x), F.hardshrink(x.half(), 0.25)), x)
    assert module.info["rewrites"]["new"] == 2
    assert "hardshrink" in kernels_of(module)


def assert_quotes(quotation, source):
    """Its lines are in `source`, in order. An ellipsis stands for the rest of one, or for more."""
    position = 0
    for line in quotation.splitlines():
        quoted = line.replace("...", "…").partition("…")[0].strip()
        assert quoted in source[position:]
        position = source.index(quoted, position)


def test_the_manual_quotes_the_source_as_it_is():
    _, *quotations = snippets("docs/adding-an-operator.md", "python")
    assert len(quotations) == 5
    for name, _, quotation in (text.partition("\n") for text in quotations):
        source = ROOT / "torchkiln" / name.removeprefix("# ")
        assert_quotes(quotation, source.read_text(encoding="utf-8"))


def test_the_manual_shows_each_stage_as_it_is(tmp_path):
    names = {}
    exec(snippets("docs/architecture.md", "python")[0], names)
    torchkiln.compile(*names["build"](), cpu="x86-64-v3", dump_ir=tmp_path, verify=False)
    shown, dumps = snippets("docs/architecture.md", "mlir"), sorted(tmp_path.iterdir())
    for quotation, dump in zip(shown, dumps, strict=True):
        assert_quotes(quotation, dump.read_text(encoding="utf-8"))


def test_the_changelog_starts_with_this_version():
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)
    assert headings[0] == torchkiln.__version__


def test_the_manual_names_only_files_that_exist():
    files = [
        path.as_posix()
        for folder in ("torchkiln", "tests", "benchmarks", "examples")
        for path in (ROOT / folder).rglob("*")
    ]
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        text = page.read_text(encoding="utf-8")
        for name in re.findall(r"`(\w+/[\w/-]+\.(?:py|mlir))`", text):
            assert name.startswith("ir/") or any(x.endswith(name) for x in files), (page.name, name)
        for link in re.findall(r"\]\(([\w./-]+)[#)]", text):
            assert (page.parent / link).exists(), (page.name, link)
