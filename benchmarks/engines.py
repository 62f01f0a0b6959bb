"""Each engine in two halves: building its file, which needs torch, and loading it."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import generating

Runner = Callable[..., np.ndarray]


@dataclass(frozen=True)
class Job:
    workload: str
    batch: int
    threads: int
    folder: Path

    def make(self) -> Any:
        from benchmarks.workloads import make

        return make(self.workload, self.batch)

    @property
    def inputs(self) -> list[np.ndarray]:
        return [np.array(x) for x in np.load(self.folder / "inputs.npz").values()]


@dataclass(frozen=True)
class Engine:
    file: str | None
    build: Callable[[Any, Path], None] | None
    load: Callable[[Job, Path], Runner]
    is_peer: bool = False
    is_exact: bool = True  # Whether it must agree with eager's f32 result.


def _build_kiln(workload: Any, path: Path, dynamic: bool = False, **options: Any) -> None:
    import torch

    import torchkiln

    inputs, shapes = workload.inputs, None
    if dynamic:
        collection = torch.export.ShapesCollection()
        for tensor, axes in zip(inputs, workload.dynamic):
            collection[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        shapes = collection.dynamic_shapes(workload.model, inputs)
    torchkiln.compile(workload.model, inputs, dynamic_shapes=shapes, samples=False, **options).save(
        path
    )


def _build_library(workload: Any, path: Path) -> None:
    import torchkiln

    if not (module := path.with_suffix(".vmfb")).exists():
        _build_kiln(workload, module)
    torchkiln.load(module).save(path)


def _build_kiln_int8(workload: Any, path: Path) -> None:
    _build_kiln(workload, path, quantize="int8", calibration=[workload.inputs])


def _build_onnx_int8(workload: Any, path: Path) -> None:
    """The same kinds of layer in int8, by ONNX Runtime's own quantizer. OpenVINO reads it too."""
    from onnxruntime import quantization

    _build_onnx(workload, floats := path.with_name("floats.onnx"))
    names = [
        spec.name
        for spec in import_module("onnx").load(floats, load_external_data=False).graph.input
    ]
    batches = iter([{name: x.numpy() for name, x in zip(names, workload.inputs)}])
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    # Between convolutions, its fast path needs every op to be quantized.
    is_convolutional = workload.inputs[0].dim() == 4
    quantization.quantize_static(
        floats,
        path,
        reader,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=None if is_convolutional else ["MatMul", "Gemm"],
        extra_options={"MatMulConstBOnly": True},
    )


def _load_kiln(job: Job, path: Path) -> Runner:
    import torchkiln

    return torchkiln.load(path, threads=job.threads)


def _build_onnx(workload: Any, path: Path) -> None:
    import torch

    torch.onnx.export(workload.model, workload.inputs, path, verbose=False, opset_version=20)


def _load_onnxruntime(job: Job, path: Path) -> Runner:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = job.threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs)))[0]


def _load_openvino(job: Job, path: Path, precision: str = "f32") -> Runner:
    import openvino

    # Left alone, it would compute in bf16 on a CPU that has it.
    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    model = openvino.Core().compile_model(
        path, "CPU", settings | {"INFERENCE_NUM_THREADS": job.threads}
    )
    request = model.create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _build_ncnn(workload: Any, path: Path) -> None:
    import torch

    traced = path.with_name("traced.pt")
    torch.jit.trace(workload.model, workload.inputs, check_trace=False).save(traced)
    kinds = {torch.float32: "f32", torch.int64: "i64"}
    shapes = ",".join(f"{list(x.shape)}{kinds[x.dtype]}" for x in workload.inputs).replace(" ", "")
    files = [f"ncnnparam={path}", f"ncnnbin={path}.bin"]
    command = [import_module("pnnx").EXEC_PATH, traced, f"inputshape={shapes}", "fp16=0", *files]
    subprocess.run(command, check=True, capture_output=True, timeout=600, cwd=path.parent)
    for leftover in path.parent.glob("traced*"):
        leftover.unlink()


def _load_ncnn(job: Job, path: Path) -> Runner:
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_vulkan_compute = job.threads, False
    for narrow in ("fp16_storage", "fp16_packed", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{narrow}", False)
    if net.load_param(str(path)) or net.load_model(f"{path}.bin"):
        raise RuntimeError("it lacks a layer")

    def run(*inputs: np.ndarray) -> np.ndarray:
        # It has no batch axis, and no 64-bit integers.
        held = [x.astype(np.int32) if x.dtype == np.int64 else x for x in inputs]
        with net.create_extractor() as extractor:
            for name, x in zip(net.input_names(), held):
                extractor.input(name, ncnn.Mat(x[0] if len(x) == 1 else x).clone())
            return np.array(extractor.extract(net.output_names()[0])[1])

    return run


def _build_mnn(workload: Any, path: Path) -> None:
    if not (source := path.with_name("model.onnx")).exists():
        _build_onnx(workload, source)
    # The `mnnconvert` command would report its use.
    convert = "import sys, _tools; _tools.mnnconvert(sys.argv)"
    arguments = [
        "-f",
        "ONNX",
        "--modelFile",
        str(source),
        "--MNNModel",
        str(path),
        "--bizCode",
        "bench",
    ]
    command = [sys.executable, "-c", convert, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=path.parent)
    if not path.exists():
        raise RuntimeError(" ".join(done.stdout.splitlines()[-2:]))


def _load_mnn(job: Job, path: Path) -> Runner:
    import MNN

    settings = {"backend": 0, "precision": "high", "numThread": job.threads}
    manager = MNN.nn.create_runtime_manager((settings,))
    net = MNN.nn.load_module_from_file(str(path), [], [], runtime_manager=manager)

    def run(*inputs: np.ndarray) -> np.ndarray:
        held = [x.astype(np.int32) if x.dtype == np.int64 else x for x in inputs]
        kinds = {"f": MNN.expr.float, "i": MNN.expr.int}
        given = [MNN.expr.const(x, x.shape, MNN.expr.NCHW, kinds[x.dtype.kind]) for x in held]
        return MNN.expr.convert(net.forward(given)[0], MNN.expr.NCHW).read().copy()

    return run


def _load_torch(job: Job, _path: Path, backend: str | None = None, freezing: bool = True) -> Runner:
    import torch

    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    model = job.make().model
    model = (
        torch.compile(model, backend=backend, options={"freezing": freezing}) if backend else model
    )
    return lambda *inputs: model(*map(torch.from_numpy, inputs)).numpy()


def _build_iree(workload: Any, path: Path, flags: tuple[str, ...] = ()) -> None:
    from torch_mlir import fx

    for module in workload.model.modules():
        module._non_persistent_buffers_set.clear()  # The stock importer fails on those.
    source = path.with_suffix(".mlirbc")
    with source.open("wb") as file:
        fx.export_and_import(workload.model, *workload.inputs).operation.write_bytecode(file)
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    tool = Path(sys.executable).with_name("iree-compile")
    command = [
        str(tool),
        str(source),
        "-o",
        str(path),
        *target,
        "--iree-llvmcpu-target-cpu=host",
        *flags,
    ]
    subprocess.run(command, check=True, capture_output=True, timeout=600)


def _load_iree(job: Job, path: Path) -> Runner:
    import iree.runtime

    iree.runtime.flags.parse_flags(f"--task_topology_max_group_count={job.threads}")
    module = iree.runtime.load_vm_flatbuffer_file(str(path), driver="local-task")
    return lambda *inputs: module.main(*inputs).to_host()


def _load_copy(job: Job, _path: Path) -> Runner:
    """The floor for a memory-bound op: its input's bytes, copied on the same threads."""
    import torch

    torch.set_num_threads(job.threads)
    target = torch.empty(job.inputs[0].shape)
    return lambda source, *_: target.copy_(torch.from_numpy(source)).numpy()


_BEST_IREE_FLAGS = (
    "--iree-opt-data-tiling",
    "--iree-llvmcpu-enable-ukernels=all",
    "--iree-preprocessing-pass-pipeline=builtin.module(util.func(iree-preprocessing-convert-conv2d-to-img2col))",
)

_TUNING_SECONDS = 60
ENGINES = {
    "kiln": Engine("kiln.vmfb", _build_kiln, _load_kiln),
    "kiln-library": Engine("kiln.so", _build_library, _load_kiln),
    "kiln-dynamic": Engine("dynamic.vmfb", partial(_build_kiln, dynamic=True), _load_kiln),
    "kiln-exact": Engine("exact.vmfb", partial(_build_kiln, exact=True), _load_kiln),
    "kiln-backend": Engine(None, None, partial(_load_torch, backend="kiln", freezing=False)),
    "kiln-frozen": Engine(None, None, partial(_load_torch, backend="kiln")),
    "kiln-tuned": Engine("tuned.vmfb", partial(_build_kiln, tune=_TUNING_SECONDS), _load_kiln),
    "onnxruntime": Engine("model.onnx", _build_onnx, _load_onnxruntime, is_peer=True),
    "openvino": Engine("model.onnx", _build_onnx, _load_openvino, is_peer=True),
    "ncnn": Engine("model.ncnn", _build_ncnn, _load_ncnn, is_peer=True),
    "mnn": Engine("model.mnn", _build_mnn, _load_mnn, is_peer=True),
    "eager": Engine(None, None, _load_torch, is_peer=True),
    "torch.compile": Engine(None, None, partial(_load_torch, backend="inductor"), is_peer=True),
    "iree": Engine("iree.vmfb", _build_iree, _load_iree, is_peer=True),
    "iree-best": Engine(
        "best.vmfb", partial(_build_iree, flags=_BEST_IREE_FLAGS), _load_iree, is_peer=True
    ),
    "kiln-int8": Engine(
        "int8.vmfb",
        _build_kiln_int8,
        _load_kiln,
        is_exact=False,
    ),
    "kiln-int8-by-row": Engine(
        "by-row.vmfb", partial(_build_kiln, quantize="int8"), _load_kiln, is_exact=False
    ),
    "onnxruntime-int8": Engine(
        "int8.onnx", _build_onnx_int8, _load_onnxruntime, is_peer=True, is_exact=False
    ),
    "openvino-int8": Engine(
        "int8.onnx", _build_onnx_int8, _load_openvino, is_peer=True, is_exact=False
    ),
    "kiln-bf16": Engine(
        "bf16.vmfb", partial(_build_kiln, precision="bf16"), _load_kiln, is_exact=False
    ),
    "openvino-bf16": Engine(
        "model.onnx",
        _build_onnx,
        partial(_load_openvino, precision="bf16"),
        is_peer=True,
        is_exact=False,
    ),
    "kiln-generate": Engine("generate.vmfb", generating.build_kiln, generating.load_kiln),
    "ctranslate2": Engine(
        "ctranslate2", generating.build_ctranslate2, generating.load_ctranslate2, is_peer=True
    ),
    "copy": Engine(None, None, _load_copy, is_exact=False),
}
DEFAULT_ENGINES = ["kiln", "onnxruntime", "openvino", "ncnn", "mnn"]
