"""The packages that a machine with torch, transformers, peft and pytest is likely to lack."""

import shutil
import subprocess
import sys
from importlib.metadata import version

FOLDER = ".wheels"
PACKAGES = [
    *("msgspec", "starlette", "uvicorn", "httptools", "llguidance"),  # stoker's own
    *("gguf", "compressed-tensors", "loguru"),  # which write the tests' checkpoints
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("hatchling", "tomlkit", "trove-classifiers"),  # to build the CPU kernels
]
PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 35)] + ["manylinux2014_x86_64"]
PIP = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]


def download(root, python_version):
    """In the versions that this environment has, since the tests have passed with those."""
    shutil.rmtree(root / FOLDER, ignore_errors=True)
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python_version}"]
    options += [f"--platform={name}" for name in PLATFORMS]
    pinned = [f"{name}=={version(name)}" for name in PACKAGES]
    subprocess.run([*PIP, "download", *options, "-d", root / FOLDER, *pinned], check=True)
    size = sum(path.stat().st_size for path in (root / FOLDER).iterdir())
    print(f"Take {FOLDER}/ along with the checkout: {size / 2**20:.1f} MiB.")


def unpack(root, scratch):
    """Gives the folders to import from. The machine's own packages are left as they are."""
    if not (found := sorted((root / FOLDER).glob("*.whl"))):
        return []
    options = ["--no-index", "--no-deps", "--no-compile", "--target", f"{scratch}/site"]
    if subprocess.run([*PIP, "install", *options, *found]).returncode:
        sys.exit(f"The wheels in {FOLDER}/ do not suit this Python: see --python-version.")
    return [f"{scratch}/site"]
