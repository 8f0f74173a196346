"""The vLLM plugin. vLLM calls `register` in each of its processes; OCTILE_VLLM=1 turns it on."""

import os

SWITCH = "OCTILE_VLLM"
CAST_SWITCH = "OCTILE_VLLM_CAST_INPUT"


def register() -> None:
    """Installs the plugin if the switch is on. Otherwise it imports and changes nothing."""
    if read_switch(SWITCH):
        read_switch(CAST_SWITCH)  # a bad value fails now, and not once a model is loaded
        from octile.vllm._install import install

        install()


def read_switch(name: str) -> bool | None:
    """An environment variable as on or off, or None if it is unset."""
    value = os.environ.get(name, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{name} is {os.environ[name]!r}; set it to 1 or 0, or unset it")
    return value in ("1", "true", "yes", "on") if value else None
