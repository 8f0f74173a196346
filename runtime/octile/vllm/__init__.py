"""The vLLM plugin. vLLM calls `register` in each of its processes; OCTILE_VLLM=1 turns it on."""

import os

SWITCH = "OCTILE_VLLM"


def register() -> None:
    """Installs the plugin if the switch is on. Otherwise it imports and changes nothing."""
    value = os.environ.get(SWITCH, "")
    if value.strip().lower() in ("", "0", "false", "no", "off"):
        return
    if value.strip().lower() not in ("1", "true", "yes", "on"):
        raise ValueError(f"{SWITCH} is {value!r}; set it to 1 to use Octile, or to 0")
    from octile.vllm._install import install

    install()
