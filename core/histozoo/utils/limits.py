"""The valid ranges of pixel size and patch size."""

from histozoo.utils.errors import UsageError

MPP_RANGE = (0.02, 50.0)
MAX_PATCH_SIZE_PX = 4096


def check_mpp(mpp: float | None, flag: str = "--mpp") -> None:
    if mpp is not None and not MPP_RANGE[0] <= mpp <= MPP_RANGE[1]:
        raise UsageError(
            f"{flag} {mpp:g} is outside the range {MPP_RANGE[0]:g} to {MPP_RANGE[1]:g}. "
            "Give micrometres per pixel: about 0.5 for a 20x scan and 0.25 for 40x."
        )
