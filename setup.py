"""Puts the folders that users copy from inside the package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

FOLDERS = ("deploy", "examples", "launch_scripts", "patches", "studies")
SHIPPED = {f"megatron_sdc.shipped.{folder}": folder for folder in FOLDERS}

setup(
    packages=[*find_packages(include=["megatron_sdc*"]), *SHIPPED],
    package_dir=SHIPPED,
    package_data={
        "megatron_sdc": ["py.typed"],
        "megatron_sdc.ops.html": ["templates/*"],
        **{package: ["*", ".gitattributes"] for package in SHIPPED},
    },
    include_package_data=False,
)
