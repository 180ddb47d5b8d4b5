"""Build the package from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_namespace_packages, setup

parser = ConfigParser()
parser.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")
settings = parser["DEFAULT"]

REPORTS = "centroid_affinity.reports"

setup(
    version=settings["version"],
    description=settings["description"],
    python_requires=f">={settings['min_python']}",
    install_requires=settings["requirements"].split(),
    extras_require={
        key.removesuffix("_requirements"): value.split()
        for key, value in settings.items()
        if key.endswith("_requirements")
    },
    entry_points={"console_scripts": settings["console_scripts"].split()},
    packages=[*find_namespace_packages(include=["centroid_affinity*"]), REPORTS],
    # The report notebooks ship as they are, so each has one source.
    package_dir={REPORTS: "nbs/9_reports"},
    package_data={
        "centroid_affinity": ["py.typed"],
        "centroid_affinity.assets": ["*.css", "*.html", "*.js", "*.txt"],
        REPORTS: ["*.ipynb"],
    },
)
