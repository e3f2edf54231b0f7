"""An editable install finds every file of the checkout, so only this shows what a wheel lacks."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_file_of_the_package_is_shipped():
    package = ROOT / "lorawave"
    files = [x for x in package.rglob("[!.]*") if x.is_file() and x.suffix != ".pyc"]
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    data = {x.relative_to(package).as_posix() for x in files if x.suffix != ".py"}
    assert data == set(settings["package-data"]["lorawave"]) >= {"py.typed"}
    assert [x for x in files if not x.with_name("__init__.py").exists()] == []
