"""Chooses the GGUF file that `-hf user/model:quant` means, as llama.cpp does."""

import re
from pathlib import Path, PurePosixPath

from torchqkern.cli._console import reason

_USUAL = ("Q4_K_M", "Q8_0")
_NOT_A_MODEL = re.compile("imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


def _listing(repository: str) -> list[str]:
    """If the hub does not answer, the files that were downloaded before."""
    import huggingface_hub

    try:
        return huggingface_hub.list_repo_files(repository)
    except Exception as error:  # the hub's errors and its HTTP client's share no other base
        try:
            folder = Path(str(huggingface_hub.snapshot_download(repository, local_files_only=True)))
        except (OSError, ValueError):
            raise OSError(f"cannot list the files of {repository}: {reason(error)}") from error
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]


def choose_file(repository: str, quant: str) -> str:
    """With no `quant`: Q4_K_M, or else Q8_0, or else the first model."""
    if repository.count("/") != 1:
        raise ValueError(f"--hf-repo must be USER/MODEL or USER/MODEL:QUANT, got {repository!r}")
    models = [
        name
        for name in sorted(_listing(repository))
        if name.endswith(".gguf")
        and not _NOT_A_MODEL.search(PurePosixPath(name).name)
        and not _LATER_SHARD.search(name)
    ]
    if not models:
        raise ValueError(
            f"{repository} has no GGUF model; give a transformers repository as --model"
        )
    for wanted in (quant,) if quant else _USUAL:
        whole = re.compile(rf"(?:^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)  # F16 is no BF16
        if found := next(filter(whole.search, models), None):
            return found
    if quant:
        raise ValueError(f"{repository} has no {quant} file; it has {', '.join(models)}")
    return models[0]
