"""Each target's description: its flags for IREE, its hardware and its limits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchkiln.common.cpus import Level, find_level
from torchkiln.common.errors import KilnError, did_you_mean
from torchkiln.common.gpus import COOPERATIVE_SIDES, HOPPER, Gpu, TensorCoreGpu
from torchkiln.common.options import TARGETS
from torchkiln.targets.compat import small_buffers
from torchkiln.targets.compat.empty_buffers import without_empty_buffers
from torchkiln.targets.compat.metal import with_safe_executables
from torchkiln.targets.compat.vulkan import with_exact_arithmetic, within_push_constants


@dataclass(frozen=True)
class Target:
    name: str
    flags: tuple[str, ...]
    hardware: Mapping[str, Any]
    level: Level | None = None  # For a CPU.
    gpu: Gpu = field(default_factory=Gpu)  # For any other.
    lacks: frozenset[str] = frozenset()  # Dtypes.
    module_attributes: Mapping[str, str] = field(default_factory=dict)
    # To IREE's output, as text in its `vm` dialect.
    amendments: tuple[Callable[[str], str], ...] = field(default=(), repr=False)
    # To the text of its kernels, once they are generated.
    kernel_amendments: tuple[Callable[[str], str], ...] = field(default=(), repr=False)
    # Of one tensor. No machine holds more than the default, and byte counts cannot overflow.
    most_bytes: int = 1 << 44


def _cpu(name: str) -> Target:
    level = find_level(name)
    flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={level.architecture}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={level.llvm_cpu}",
        *(
            [f"--iree-llvmcpu-target-cpu-features={level.llvm_features}"]
            if level.llvm_features
            else []
        ),
        "--iree-llvmcpu-debug-symbols=false",
        # What NumPy guarantees, so that its arrays need no copy.
        "--iree-stream-resource-min-offset-alignment=16",
        "--iree-stream-resource-memory-model=unified",
    )
    hardware = {
        "cpu": level.name,
        "architecture": level.architecture,
        "features": list(level.features),
    }
    return Target("cpu", flags, hardware, level)


# The PTX that each card gets. IREE has no description of sm_90 to sm_110, but PTX is forward
# compatible, so their drivers compile that of sm_80.
_PTX = {n: n for n in (70, 72, 75, 80, 86, 87, 89, 120, 121)} | dict.fromkeys(
    (88, 90, 100, 101, 103, 110), 80
)
CUDA_ARCHS = {f"sm_{card}": f"sm_{ptx}" for card, ptx in sorted(_PTX.items())} | {
    "sm_90a": "sm_90a"
}
# Of a typical card of each kind. They guide the choice of tiles, never a result.
_MULTIPROCESSORS = {80: 108, 86: 82, 87: 16, 88: 12, 89: 128, 90: 132}
_MULTIPROCESSORS |= {100: 148, 101: 20, 103: 148, 110: 20, 120: 170, 121: 48}


# Drivers before PTX 8.7 store the strides of a tensor map wrongly, so they must not load this.
_HOPPER_DEVICE = """[#hal.device.target<"cuda", [
  #hal.executable.target<"cuda", "cuda-nvptx-fb", {iree_codegen.target_info =
    #iree_gpu.target<arch = "sm_90a", features = "+ptx87", wgp = <
      compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
      subgroup = shuffle|arithmetic, dot = dp4xi8toi32, subgroup_size_choices = [32],
      max_workgroup_sizes = [1024, 1024, 1024], max_thread_count_per_workgroup = 1024,
      max_workgroup_memory_bytes = 232448, max_workgroup_counts = [2147483647, 65535, 65535]>>}>
  ]> : !hal.device]"""


def _cuda(arch: str) -> Target:
    ptx = CUDA_ARCHS[arch]
    hardware = {"arch": arch, "code": f"PTX for {ptx}"}
    if arch == "sm_90a":
        attributes = {"hal.device.targets": _HOPPER_DEVICE}
        return Target("cuda", (), hardware, gpu=HOPPER, module_attributes=attributes)
    # The oldest PTX version that knows the architecture, so that the most drivers load it.
    version = {"sm_89": 78, "sm_120": 87, "sm_121": 88}.get(ptx, 76)
    flags = (
        "--iree-hal-target-device=cuda",
        f"--iree-cuda-target={ptx}",
        f"--iree-cuda-target-features=+ptx{version}",
    )
    card = int(arch.removeprefix("sm_"))
    older = Gpu(multiprocessors=40, most_workgroups=None)
    gpu = TensorCoreGpu(multiprocessors=_MULTIPROCESSORS[card]) if card >= 80 else older
    return Target("cuda", flags, hardware, gpu=gpu)


def _in_small_buffers() -> str:
    """Returns the flag that keeps IREE from packing all weights into one buffer."""
    return f"--iree-stream-resource-max-allocation-size={small_buffers.MOST_BYTES}"


def _metal(arch: str) -> Target:
    # Apple's tools would compile a metallib with fast math.
    flags = (
        "--iree-hal-target-device=metal",
        "--iree-metal-compile-to-metallib=false",
        _in_small_buffers(),
    )
    return Target(
        "metal",
        flags,
        {"arch": arch, "code": "MSL source"},
        gpu=Gpu(has_simdgroup_matrices=arch == "apple7"),
        lacks=frozenset({"f64"}),
        amendments=(with_safe_executables, without_empty_buffers, small_buffers.with_size_checks),
        most_bytes=small_buffers.MOST_BYTES,
    )


# Code for one subgroup size gives wrong reductions on another, so the default uses no subgroups.
VULKAN_ARCHS = {"generic": None, "subgroup8": 8, "subgroup32": 32, "subgroup64": 64}
VULKAN_ARCHS |= {f"coopmat{size}": size for size in COOPERATIVE_SIDES}
# Naming any one of IREE's matrix instructions turns the extension on.
_COOPERATIVE = "mma = [<WMMAR3_F32_16x16x16_F16>], "
_VULKAN_DEVICE = """[#hal.device.target<"vulkan", [
  #hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{iree_codegen.target_info =
    #iree_gpu.target<arch = "", features = "spirv:{version},cap:Shader", wgp = <
      compute = fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
      subgroup = {subgroups}, {matrices}subgroup_size_choices = [{size}],
      max_workgroup_sizes = [256, 256, 64], max_thread_count_per_workgroup = 256,
      max_workgroup_memory_bytes = 32768, max_workgroup_counts = [65535, 65535, 65535]>>}}>
  ]> : !hal.device]"""


def _vulkan(arch: str) -> Target:
    size = VULKAN_ARCHS[arch]
    side = COOPERATIVE_SIDES[size] if size and arch.startswith("coopmat") else None
    device = _VULKAN_DEVICE.format(
        subgroups="shuffle|arithmetic" if size else "none",
        size=size or 32,
        version="v1.6" if side else "v1.3",
        matrices=_COOPERATIVE if side else "",
    )
    hardware = {"arch": arch, "code": "SPIR-V"}
    return Target(
        "vulkan",
        # A command buffer that IREE's driver replays still copies to its first call's memory.
        ("--iree-hal-indirect-command-buffers=false", _in_small_buffers()),
        hardware,
        gpu=Gpu(subgroup=size or 1, cooperative_side=side),
        lacks=frozenset({"f64"}),
        module_attributes={"hal.device.targets": device},
        amendments=(without_empty_buffers, small_buffers.with_size_checks),
        kernel_amendments=(within_push_constants, with_exact_arithmetic),
        most_bytes=small_buffers.MOST_BYTES,
    )


_GPUS = {
    "cuda": (_cuda, "sm_80", CUDA_ARCHS.keys()),
    "metal": (_metal, "apple", ("apple", "apple7")),
    "vulkan": (_vulkan, "generic", VULKAN_ARCHS.keys()),
}


def find_target(name: str, cpu: str = "host", arch: str | None = None) -> Target:
    if name not in TARGETS:
        raise KilnError(f"unknown target '{name}'. {did_you_mean(str(name), TARGETS)}")
    if name == "tosa":
        raise KilnError(
            "TOSA is MLIR text, not a module to call. Write it with `kiln compile --target tosa`."
        )
    if name == "cpu":
        if arch is not None:
            raise KilnError("--arch names a GPU. For a CPU, use --cpu.")
        return _cpu(cpu)
    if cpu != "host":
        raise KilnError(f"--cpu does not apply to the target {name}. Use --arch.")
    make, default, known = _GPUS[name]
    if arch is not None and arch not in known:
        raise KilnError(f"unknown {name} architecture '{arch}'. Choose from: {', '.join(known)}.")
    return make(arch or default)
