"""tokenmill with only the reader's dependencies, for a training environment. All else comes from the top's settings."""

import tomllib
from pathlib import Path

from setuptools import find_packages, setup

TOP = Path("../..")
NEEDED = ("fsspec", "msgspec", "numpy", "pyarrow", "xxhash")
settings = tomllib.loads((TOP / "pyproject.toml").read_text())
project = settings["project"]

setup(
    name=project["name"],
    version=f"{project['version']}+reader",
    python_requires=project["requires-python"],
    install_requires=[each for each in project["dependencies"] if each.partition(">")[0] in NEEDED],
    package_dir={"": str(TOP / "src")},
    packages=find_packages(TOP / "src"),
    package_data={"": settings["tool"]["setuptools"]["package-data"]["*"]},
    entry_points={"console_scripts": [f"tokenmill = {project['scripts']['tokenmill']}"]},
)
