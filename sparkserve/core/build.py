"""What an engine's binaries hold, and so which of its kernels a GPU and its driver can run."""

from dataclasses import dataclass

from sparkserve.core.machine import Machine

EVERY_KERNEL = "its basic kernels"  # no model runs without them


@dataclass(frozen=True, order=True)
class Kernel:
    """Compiled code that comes with PTX. On a GPU that it has no native code for, the driver must compile that."""

    name: str
    native: tuple[str, ...]  # targets, as nvcc names them: 80, 90a or 120f
    ptx_target: str
    ptx_version: str

    @property
    def cuda(self) -> tuple[int, int]:
        """Return the first CUDA whose driver compiles this PTX: 9.2 came with 13.2. CUDA 12.6 brought no new one."""
        major, minor = map(int, self.ptx_version.split("."))
        return major + 4, minor + (major == 8 and minor > 5)

    def needs_ptx(self, sm: int) -> bool:
        """Return True if the driver must compile this kernel's PTX for a GPU, for want of native code."""
        has_ptx = _covers(self.ptx_target, sm) or (self.ptx_target.isdigit() and int(self.ptx_target) <= sm)
        return has_ptx and not any(_covers(target, sm) for target in self.native)


@dataclass(frozen=True)
class Shortfall:
    """The kernels that a driver cannot run, and the CUDA that it would have to run."""

    kernels: tuple[str, ...]
    cuda: str

    @property
    def is_total(self) -> bool:
        """Return True if even the basic kernels cannot run, so that no model does."""
        return EVERY_KERNEL in self.kernels

    def explain(self, label: str, machine: Machine) -> str:
        built = "is" if self.is_total else f"has {' and '.join(self.kernels)} on sm_{machine.sm} only as PTX"
        driver = f"the usual driver {machine.driver}" if machine.driver_assumed else f"driver {machine.driver}"
        needs = f"built for CUDA {self.cuda}" if self.is_total else f"for CUDA {self.cuda}"
        return f"{label} {built} {needs}, and {driver} runs only CUDA {machine.cuda}."

    def advise(self, engine_name: str, runnable: str | None) -> str:
        """Return the fix, given the newest release that does run."""
        driver = f"install a driver for which nvidia-smi shows CUDA {self.cuda} or later"
        if not runnable:
            return f"Give --engine-path or --image a build for this driver's CUDA, or {driver}."
        move = f"sparkserve engine upgrade {engine_name}=={runnable}"
        return f"{runnable} runs here: `{move}`, and name no other release, path or image. Or {driver}."


@dataclass(frozen=True)
class Build:
    """The CUDA that an engine's libraries link, and the kernels in them that come with PTX."""

    cuda_major: int = 0  # of the runtime that it links; 0 where that is not known
    kernels: tuple[Kernel, ...] = ()

    @property
    def cuda(self) -> tuple[int, int]:
        """Return the CUDA version that the engine was built with, as far as its libraries show it."""
        return max([(self.cuda_major, 0), *(kernel.cuda for kernel in self.kernels)])

    def lacks_gpu(self, sm: int) -> bool:
        """Return True if the basic kernels are known, and have neither native code nor PTX for a GPU."""
        basic = [kernel for kernel in self.kernels if kernel.name == EVERY_KERNEL]
        return bool(basic) and not any(k.needs_ptx(sm) or any(_covers(each, sm) for each in k.native) for k in basic)

    def compiles_first(self, sm: int) -> bool:
        """Return True if the driver must compile even the basic kernels for a GPU."""
        return any(kernel.name == EVERY_KERNEL and kernel.needs_ptx(sm) for kernel in self.kernels)

    def find_shortfall(self, machine: Machine) -> Shortfall | None:
        """Return what the machine's driver cannot run of this build. Native code needs only the major version."""
        if not (driver := machine.cuda_version):
            return None
        if driver[0] < self.cuda_major:
            return Shortfall((EVERY_KERNEL,), "{}.{}".format(*self.cuda))
        stuck = [k for k in self.kernels if k.cuda > driver and any(k.needs_ptx(gpu.sm) for gpu in machine.gpus)]
        if not stuck:
            return None
        return Shortfall(tuple(sorted({k.name for k in stuck})), "{}.{}".format(*max(k.cuda for k in stuck)))


def _covers(target: str, sm: int) -> bool:
    """Return True if code for a target runs on a GPU. It does on later chips of its generation, unless it ends in a."""
    number = int(target.rstrip("af"))
    return number == sm if target.endswith("a") else number // 10 == sm // 10 and number <= sm
