"""Every benchmark and script imports without errors, so that a rename cannot break one unnoticed.

The test runs this file as a subprocess, which keeps the scripts' changes to `sys.path` and `sys.modules` out of pytest.
"""

import ast
import runpy
import subprocess
import sys
import traceback
from pathlib import Path
from unittest.mock import MagicMock

ROOT = Path(__file__).absolute().parents[1]
SCRIPT_PATHS = sorted([*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("scripts/**/*.py")])
# These are installed only in the peers' environments.
PEER_MODULES = (
    "cellpose.vit",
    "instanseg.utils.models.InstanSeg_UNet",
    "lazyslide",
    "tiatoolbox.models.engine.patch_predictor",
    "tiatoolbox.models.models_abc",
)


def test_all_scripts_import(tmp_path):
    # -P keeps tests/ off sys.path, so a script that uses the test helpers must find them itself.
    process = subprocess.run([sys.executable, "-P", __file__], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert SCRIPT_PATHS
    assert process.stdout.splitlines() == list(map(str, SCRIPT_PATHS))  # no script printed anything
    assert not list(tmp_path.iterdir())


def import_script(path):
    """Import `path` with the `sys.path` of `python path`, and run the `from` imports inside its functions too."""
    original_search_path = sys.path.copy()
    is_in_package = path.with_name("__init__.py").exists()  # which a script beside that package imports
    sys.path.insert(0, str(path.parents[1] if is_in_package else path.parent))
    try:
        runpy.run_path(str(path))
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                exec(compile(ast.Module([node]), path, "exec"), {})
    finally:
        unload_modules(set(sys.path) - set(original_search_path))
        sys.path[:] = original_search_path


def unload_modules(directories):
    """Unload the modules of the project's `directories`, so that the next script cannot rely on them being cached."""
    project_directories = [Path(directory) for directory in directories if Path(directory).is_relative_to(ROOT)]
    names = {path.stem for directory in project_directories for path in directory.iterdir()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in names:
            module_path = Path(getattr(module, "__file__", None) or "")
            if any(map(module_path.is_relative_to, project_directories)):
                del sys.modules[name]


def main():
    sys.modules.update({name: MagicMock() for name in PEER_MODULES})
    failure_count = 0
    for path in SCRIPT_PATHS:
        try:
            import_script(path)
        except Exception:  # continue, so that one run reports all broken scripts
            traceback.print_exc()
            failure_count += 1
        else:
            print(path)
    sys.exit(failure_count)


if __name__ == "__main__":
    main()
