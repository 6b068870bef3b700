"""`ragen-tasks new`: a working task to start from. Each sort is a folder in templates/."""

import re
import shutil
from pathlib import Path

import yaml

from ragen_tasks.errors import InputError
from ragen_tasks.spec import shipped_groups, shipped_tasks
from ragen_tasks.utils.atomic import new_folder

_TEMPLATES = Path(__file__).resolve().parent / "templates"
_YAML = "task.yaml.in"  # lm-eval would take any .yaml in a folder that it scans for a task


def sorts() -> dict[str, str]:
    """What each sort is for, from the first line of its YAML."""
    return {
        path.parent.name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for path in sorted(_TEMPLATES.glob(f"*/{_YAML}"))
    }


def write_task(sort: str, name: str, out: Path) -> Path:
    """Write a task of one of `sorts` into the new folder `out`, and give the path of its YAML."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,99}", name):
        raise InputError(f"{name!r} cannot name a task. Use up to 100 letters, digits, _ and -, with a letter first.")
    if name in shipped_tasks() or name in shipped_groups():
        raise InputError(f"{name} is built in. Choose another name.")
    with new_folder(out) as draft:
        for file in (_TEMPLATES / sort).iterdir():
            if file.name == _YAML:
                text = file.read_text(encoding="utf-8").replace(f"task: my_{sort}\n", yaml.safe_dump({"task": name}))
                (draft / f"{name}.yaml").write_text(text, encoding="utf-8")
            elif file.is_file():
                shutil.copyfile(file, draft / file.name)
    return out / f"{name}.yaml"
