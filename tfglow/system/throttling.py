"""Why a GPU's clocks are held down, as NVML tells it."""

from contextlib import suppress

# NVML's nvmlClocksEventReason bits. The others, such as being idle, slow no work.
REASONS = {
    0x02: "a clock limit that was set for it",
    0x04: "its power cap",
    0x08: "a hardware slowdown",
    0x10: "a slower GPU in its sync-boost group",
    0x20: "its temperature",
    0x40: "overheating",
    0x80: "the power supply's brake",
}


def throttle_reasons(uuid: str) -> list[str]:
    """Return what slows this GPU now. It is empty if nothing does, or if NVML does not tell."""
    import pynvml

    bits = 0
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            bits = pynvml.nvmlDeviceGetCurrentClocksEventReasons(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        finally:
            pynvml.nvmlShutdown()
    return [reason for bit, reason in REASONS.items() if bits & bit]
