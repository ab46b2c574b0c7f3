"""Packages that are installed apart from .venv, each in its own folder under .cache/, for tests and benchmarks."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

CACHE = Path(__file__).parent.parent / ".cache"
# With what its filters import and .venv lacks.
DATATROVE = ("datatrove==0.10.1", "loguru==0.7.3", "humanize==4.17.0")
# It ships the chat templates of many models.
TRL = "trl==1.20.0"
SEGMENTERS = ("fugashi==1.5.2", "jieba==0.42.1", "pythainlp==5.4.1", "signwriting==0.1.19", "unidic-lite==1.0.8")


def installed(requirement: str) -> Path:
    """The folder that holds this package, without its dependencies."""
    folder = CACHE / requirement.replace("==", "-")
    if not folder.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            uv, draft = Path(sys.executable).with_name("uv"), Path(scratch, "draft")
            options = ["-q", "-p", sys.executable, "--no-deps", "--target", draft]
            subprocess.run([uv, "pip", "install", *options, requirement], check=True)
            with suppress(OSError):  # Another test got there first.
                draft.rename(folder)
    return folder


def with_old_tokenizers() -> dict[str, str]:
    """Environment variables under which Python finds tokenizers 0.23 in place of 1.x."""
    return _with("tokenizers==0.23.3")


def with_transformers() -> dict[str, str]:
    """The same for transformers, with the dependencies that .venv lacks or has in other versions."""
    return _with("transformers==5.27.1", "tokenizers==0.23.3", "safetensors==0.8.0", "protobuf==7.37.1")


def with_mistral_common() -> dict[str, str]:
    return _with("mistral-common==1.13.1", "pydantic-extra-types==2.11.1", "pycountry==26.2.16")


def _with(*requirements: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(installed(each)) for each in requirements)}


def llama_models() -> Path:
    return installed("llama-models==0.3.0") / "llama_models"


def mistral_model(name: str = "tokenizer.model.v1") -> Path:
    return installed("mistral-common==1.13.1") / "mistral_common" / "data" / name
