"""Adds the compiled loops to a wheel. With no C compiler the wheel is pure Python."""

import runpy
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileLoops(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        compiled = runpy.run_path(str(Path(self.root, "streamscale/base/compiled.py")))
        library, is_editable = compiled["LIBRARY"], version == "editable"
        self._scratch = TemporaryDirectory()
        built = library if is_editable else Path(self._scratch.name, library.name)
        if not compiled["build"](built):
            self.app.display_warning("No C compiler was found, so NumPy will do all the work.")
        elif not is_editable:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["force_include"][str(built)] = library.relative_to(self.root).as_posix()
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._scratch.cleanup()
