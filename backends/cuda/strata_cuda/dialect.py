"""What differs between the GPUs that CuPy drives, and how those GPUs are found."""

from dataclasses import dataclass
from importlib.resources import files

from strata.errors import BackendError
from strata.kernels.device import Device

SHARED_PRELUDE = (files("strata_cuda") / "prelude.h").read_text("utf-8")


@dataclass(frozen=True, kw_only=True)
class Dialect:
    kind: str
    maker: str
    prelude: str
    options: tuple[str, ...]
    mapped_flags: int
    capturable: bool
    install: str

    def devices(self) -> list[str]:
        try:
            from cupy.cuda import runtime
        except ImportError as error:
            raise BackendError(f"the {self.kind} backend needs CuPy: {self.install}") from error
        if runtime.is_hip != (self.kind == "hip"):
            raise BackendError(
                f"the CuPy that is installed is not for {self.maker} GPUs: uninstall it,"
                f" then {self.install}"
            )
        try:
            indexes = range(runtime.getDeviceCount())
            names = [runtime.getDeviceProperties(index)["name"].decode() for index in indexes]
            return [f"{name} (driver API {runtime.driverGetVersion()})" for name in names]
        except RuntimeError as error:
            raise BackendError(
                f"no {self.maker} GPU answers ({error}): install its driver, or use --backend auto"
            ) from error

    def open(self, index: int | None) -> Device:
        index, count = index or 0, len(self.devices())
        if index >= count:
            raise BackendError(f"there is no {self.maker} GPU {index}: this machine has {count}")
        from strata_cuda.device import CupyDevice

        return CupyDevice(index, self)
