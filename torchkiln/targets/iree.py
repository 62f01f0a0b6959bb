"""Running `iree-compile`."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from torch_mlir import ir

from torchkiln.common.cores import usable_cores
from torchkiln.common.errors import KilnError
from torchkiln.common.files import temporary_folder
from torchkiln.ir.builder import create
from torchkiln.ir.locations import at_line
from torchkiln.ir.program import body_of, name_of, ops_in
from torchkiln.targets.compat import float_mode, host_program
from torchkiln.targets.compat.bytecode import respell
from torchkiln.targets.compat.edits import require_checked_version
from torchkiln.targets.compat.empty_grids import skipping_empty_grids
from torchkiln.targets.compat.linker import with_markers
from torchkiln.targets.target import Target
from torchkiln.targets.tools import Diagnostic, run_tool

_FLAGS = (
    "--iree-input-type=torch",
    "--iree-input-demote-f64-to-f32=false",
    # The caller waits anyway, and the asynchronous wrapper triples the cost of a call.
    "--iree-torch-emit-async-entry-points=false",
    # It would run our kernels at compile time, on a CPU that they are not made for.
    "--iree-opt-const-eval=false",
    # Our own passes move transposes, and this one breaks an op that has two results.
    "--iree-global-opt-propagate-transposes=false",
    "--iree-scheduling-dump-statistics-format=csv",
    "--iree-scheduling-dump-statistics-file=statistics.csv",
    "--iree-hal-preprocess-executables-with=builtin.module(hal.executable.variant(builtin.module("
    "iree-util-link-modules{library-path=.},inline{default-pipeline=})))",
    "--mlir-print-op-on-diagnostic=false",
)
_OUTPUT_FLAGS = ("--iree-vm-bytecode-module-strip-source-map", "--iree-vm-emit-polyglot-zip=false")
_LEAST_CORES_FOR_THREADS = 3  # With fewer, its threads cost about as much time as they save.


class CompilerError(KilnError):
    pass


@dataclass(frozen=True)
class Invocation:
    folder: Path  # Where `write_input` wrote.
    target: Target
    time_limit: float
    links: bool = False  # Whether it names weights that are to be linked in.
    # Whether all of its kernels are ours. Then IREE need not check the IR after each of its passes,
    # which is a third of its time.
    is_all_ours: bool = False
    has_irees_kernels: bool = True
    hoists: bool = True  # Whether IREE may move work on constants to the module's start.


@dataclass(frozen=True)
class Code:
    image: bytes  # To be linked.
    dispatches: dict[str, int]  # By function.
    host_program: bytes = b""  # For a CPU.


def tool(name: str) -> str:
    package = find_spec("iree.compiler")
    assert package and package.origin
    folder = Path(package.origin).parent / "_mlir_libs"
    return str(next(path for path in (folder / name, folder / f"{name}.exe") if path.exists()))


def write_input(module: ir.Module, target: Target, folder: Path) -> None:
    for name, text in target.module_attributes.items():
        module.operation.attributes[name] = ir.Attribute.parse(text)
    _set_bodies_aside(module, folder)
    _write(module, folder / "module.mlirbc")
    if target.level:
        (folder / "float_mode.mlir").write_text(float_mode.library(target.level.architecture))
    else:
        respell(folder / "module.mlirbc")


def _write(module: ir.Module, path: Path) -> None:
    with path.open("wb") as file:
        module.operation.write_bytecode(file)


def _set_bodies_aside(module: ir.Module, folder: Path) -> None:
    """Moves each kernel's body to a file that IREE links in late.

    Its passes for the host would otherwise walk every body about 100 times.
    """
    executables = (op for op in ops_in(module.body) if op.name == "stream.executable")
    for inner in (
        op for x in executables for op in ops_in(body_of(x)) if op.name == "builtin.module"
    ):
        for function in (x for x in ops_in(body_of(inner))[1:] if x.regions[0].blocks):
            attributes = {name: function.attributes[name] for name in function.attributes}
            with ir.InsertionPoint(function):
                create("func.func", [], [], 1, **attributes)
            (library := ir.Module.create()).body.append(function)
            _write(library, folder / f"{name_of(function).partition('.')[0]}.mlirbc")


def compile_input(job: Invocation, extra: Sequence[str] = ()) -> Code:
    require_checked_version()
    flags = [*_FLAGS, *job.target.flags, *extra]
    flags += ["--verify=false"] if job.is_all_ours else []
    flags += ["--mlir-disable-threading"] if usable_cores() < _LEAST_CORES_FOR_THREADS else []
    flags += [] if job.hoists else ["--iree-opt-const-expr-hoisting=false"]
    flags += host_program.FLAGS if job.target.level else []
    source, changes = "module.mlirbc", list(job.target.kernel_amendments)
    if job.target.level and job.has_irees_kernels:
        changes.append(
            functools.partial(float_mode.in_irees_kernels, job.target.level.architecture)
        )
    if changes:
        source = _amended(job, source, "executable-targets", changes, flags)
        flags.append("--compile-from=executable-targets")
    amendments = [*job.target.amendments, *[with_markers] * job.links]
    if job.target.name == "cuda" and job.has_irees_kernels:
        amendments.append(skipping_empty_grids)
    if amendments:
        source = _amended(job, source, "vm", amendments, flags)
        flags = ["--compile-from=vm", "--verify=false"]
    _run(job, source, "module.vmfb", *flags, *_OUTPUT_FLAGS)
    dispatches = _count_dispatches((job.folder / "statistics.csv").read_text())
    host = host_program.read_dump(job.folder) if job.target.level else b""
    return Code((job.folder / "module.vmfb").read_bytes(), dict(dispatches), host)


def _amended(
    job: Invocation,
    source: str,
    stage: str,
    changes: Sequence[Callable[[str], str]],
    flags: Sequence[str],
) -> str:
    """Compiles up to `stage`, and changes the text. Returns the name of its file."""
    text = job.folder / f"{stage}.mlir"
    _run(job, source, text.name, *flags, f"--compile-to={stage}")
    changed = functools.reduce(lambda x, change: change(x), changes, text.read_text("utf-8"))
    text.write_text(changed, "utf-8")
    return text.name


def _run(job: Invocation, source: str, result: str, *flags: str) -> None:
    command = [tool("iree-compile"), source, "-o", result, *flags]
    status, errors = run_tool("iree-compile", command, job.folder, job.time_limit)
    if status or errors:  # It can print an error and still exit with 0.
        raise CompilerError(_explain(errors, status, job.target))


def accepts(module: ir.Module, target: Target, time_limit: float) -> bool:
    with temporary_folder() as folder:
        write_input(module, target, Path(folder))
        try:
            compile_input(Invocation(Path(folder), target, time_limit))
        except CompilerError:
            return False
    return True


def _explain(errors: Sequence[Diagnostic], status: int, target: Target) -> str:
    if errors:
        cause = f"{at_line(errors[0].line)}: {errors[0].message[:240]}"
    elif status == -9:
        cause = ": it was killed, probably for lack of memory"
    else:
        cause = f": it crashed with status {status}"
    return (
        f"IREE could not compile the model for {target.name}{cause}. --dump-ir DIR keeps its input."
    )


def _count_dispatches(statistics: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    function = ""
    for line in statistics.splitlines():
        if line.startswith(";") and ">" in line:
            function = found[1] if (found := re.search(r'util\.func @"?([\w$]+)', line)) else ""
        counts[function] += bool(re.match(r'\d+,"dispatch"', line))
    return counts
