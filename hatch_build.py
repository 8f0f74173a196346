"""With OCTILE_BUNDLE set to a built liboctile.so, makes a platform wheel that contains it."""

import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        to_build = (
            [] if os.environ.get("OCTILE_BUNDLE") else metadata["optional-dependencies"]["build"]
        )
        metadata["dependencies"] = [*self.config["dependencies"], *to_build]


class BundleLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        chosen = os.environ.get("OCTILE_BUNDLE")
        if not chosen or version == "editable":
            return
        sys.path[:0] = [str(Path(self.root, root)) for root in ("generator", "templates")]
        from octile_gen import locations

        library = Path(self.root, chosen)
        if locations.built_from(library) != locations.sources_digest():
            raise SystemExit(
                f"OCTILE_BUNDLE: {library} is missing or was not built from these sources; "
                "run `python generate.py` and name the liboctile.so in its build folder"
            )
        build_data["force_include"][str(library)] = f"octile/{locations.SHARED_LIBRARY}"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
