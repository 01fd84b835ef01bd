"""Device and precision selection, compilation, seeding and out-of-memory errors."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps

import torch
lazy from torch._functorch import config as functorch_config

from auxbench.errors import AuxbenchError, get_first_line
from auxbench.numerics.rng import make_key
from auxbench.runtime.progress import log

MIN_STEPS_TO_COMPILE = 10_000
MAX_CAUSE_LENGTH = 300
# These failed allocations are a plain `RuntimeError`: on a CPU, of pinned memory, and in a CUDA library.
_OUT_OF_MEMORY_MESSAGES = ("DefaultCPUAllocator", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")


class Device:
    """A torch device, and the precision that networks use on it: bfloat16 if it has native support, else float32.

    Args:
        name: A torch device name such as "cpu" or "cuda:1". Default: CUDA if it is available, else the CPU.
            "cuda" without an index selects the GPU numbered `LOCAL_RANK`.

    Raises:
        AuxbenchError: The CUDA device does not exist, or the installed torch does not support it.
    """

    def __init__(self, name: str | None = None) -> None:
        self.torch = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.is_cuda = self.torch.type == "cuda"
        if self.is_cuda and self.torch.index is None:
            self.torch = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if self.is_cuda:
            if self.torch.index >= (device_count := torch.cuda.device_count()):
                raise AuxbenchError(
                    f"Device {self.torch} is not available: torch detects {device_count} CUDA devices. "
                    "Use --device cpu."
                )
            _select_cuda_device(self.torch)
            torch.backends.cudnn.benchmark = True
            self.bfloat16 = torch.cuda.get_device_capability(self.torch) >= (8, 0)
        else:  # emulated bfloat16 is slower than float32
            self.bfloat16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
        self.precision = "bfloat16" if self.bfloat16 else "float32"

    def __reduce__(self) -> tuple[type[Device], tuple[str]]:
        """Pickle the device type without its index, so that each rank unpickles its local device."""
        return Device, (self.torch.type,)

    def __str__(self) -> str:
        return f"{self.torch.type} ({self.precision})"

    def autocast(self) -> AbstractContextManager[object]:
        """Return a context that enables bfloat16 autocast, if the device supports it."""
        return torch.autocast(self.torch.type, torch.bfloat16, enabled=self.bfloat16)

    def move_module(self, module: torch.nn.Module) -> None:
        """Move `module` to this device in place, in channels-last memory format."""
        module.to(self.torch, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the CPU `tensor` on this device. A GPU copy uses pinned memory, so that the host does not block."""
        return tensor.pin_memory().to(self.torch, non_blocking=True) if self.is_cuda else tensor

    def compile_for_steps[**P](self, steps: int, function: Callable[P, torch.Tensor]) -> Callable[P, torch.Tensor]:
        """Compile `function` into CUDA graphs if `steps` calls amortize the compilation; else return it unchanged."""
        if self.is_cuda and self.bfloat16 and steps >= MIN_STEPS_TO_COMPILE:
            log.info("Compiling for the GPU (about one minute)")
            return compile_with_fallback(function)
        return function

    @contextmanager
    def seed_generators(self, *labels: object) -> Iterator[None]:
        """Seed torch's random generators from `labels` inside the context, and restore their state on exit."""
        seed = int(make_key(*labels)[0]) >> 1
        with torch.random.fork_rng([self.torch] if self.is_cuda else []):
            torch.default_generator.manual_seed(seed)
            if self.is_cuda:
                torch.cuda.default_generators[self.torch.index].manual_seed(seed)
            yield


def _select_cuda_device(device: torch.device) -> None:
    """Make `device` current, and run one kernel on it: torch lists a GPU even if it has no kernels for it."""
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        raise AuxbenchError(
            f"torch {torch.__version__} cannot run on {device}: {get_first_line(error, MAX_CAUSE_LENGTH)}. "
            "Install a build of torch that supports this GPU and its driver, or use --device cpu."
        ) from error


def compile_with_fallback[**P](function: Callable[P, torch.Tensor]) -> Callable[P, torch.Tensor]:
    """Return `function` compiled. After a failed compilation, the result logs the cause and runs eagerly."""
    compiled = torch.compile(function, mode="reduce-overhead", dynamic=False)
    has_failed = False

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> torch.Tensor:
        nonlocal has_failed
        if not has_failed:
            try:
                # By default the backward graph is compiled in `backward()`, outside this handler.
                with functorch_config.patch(force_non_lazy_backward_lowering=True):
                    return compiled(*args, **kwargs)
            except Exception as error:  # an error of `function` itself is raised again by the eager call
                has_failed = True
                cause = get_first_line(error, MAX_CAUSE_LENGTH)
                log.warning("Compilation failed, so training continues without it: %s", cause)
        return function(*args, **kwargs)

    return wrapper


class _OutOfMemoryError(AuxbenchError):
    """Reports a failed allocation, with its remedy."""


@contextmanager
def wrap_out_of_memory(hint: str) -> Iterator[None]:
    """Convert a failed allocation into an `AuxbenchError`. The innermost context's `hint` names the option to lower."""
    try:
        yield
    except _OutOfMemoryError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while isinstance(cause, AuxbenchError):  # an error in a user's code is wrapped already
            cause = cause.__cause__
        has_message = isinstance(cause, RuntimeError) and any(text in str(cause) for text in _OUT_OF_MEMORY_MESSAGES)
        if not (has_message or isinstance(cause, MemoryError | torch.OutOfMemoryError)):
            raise
        raise _OutOfMemoryError(f"Out of memory. {hint}") from error


def run_in_float32[**P](function: Callable[P, torch.Tensor]) -> Callable[P, torch.Tensor]:
    """Decorate `function` to run with autocast disabled, because rounding changes predictions that are near ties."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> torch.Tensor:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return function(*args, **kwargs)

    return wrapper
