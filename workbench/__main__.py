"""The command line: `workbench notebooks FOLDER` and `workbench doctor`."""

import argparse
import shutil
import sys
from pathlib import Path

from workbench.runtime.doctor import doctor


def main() -> None:
    parser = argparse.ArgumentParser("workbench")
    commands = parser.add_subparsers(dest="command", required=True)
    copying = commands.add_parser("notebooks", help="copy the notebooks to a folder")
    copying.add_argument("folder", type=Path, nargs="?", default=Path("notebooks"))
    commands.add_parser("doctor", help="report versions, devices, precision and memory")
    options = parser.parse_args()
    try:
        print(
            doctor()
            if options.command == "doctor"
            else _copy_notebooks(options.folder.expanduser())
        )
    except OSError as error:
        sys.exit(f"workbench: {error}")


def _copy_notebooks(folder: Path) -> str:
    """A notebook that is there already may hold the user's work, so it stays."""
    package = Path(__file__).parent
    source = (
        package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"
    )
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for notebook in sorted(source.glob("*.ipynb")):
        if (folder / notebook.name).exists():
            lines.append(f"kept your  {folder / notebook.name}")
        else:
            lines.append(f"copied     {shutil.copyfile(notebook, folder / notebook.name)}")
    return "\n".join([*lines, f"Open them with: jupyter lab {folder}"])


if __name__ == "__main__":
    main()
