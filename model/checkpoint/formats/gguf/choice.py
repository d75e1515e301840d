"""Chooses among the GGUF files of a folder or a repository, by their names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from callwright.model.errors import CheckpointError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])((?:UD-)?(?:[IT]?Q\d|B?F(?:16|32)|FP16|MXFP4|NVFP4)(?:_[A-Z0-9]+)*)(?![A-Z0-9])",
    re.IGNORECASE,
)
_NO_MODEL = re.compile(r"mmproj|^mtp-|^\._", re.IGNORECASE)
_IMATRIX = re.compile(r"^imatrix|\.imatrix\.", re.IGNORECASE)
_TOWER_TYPES = ["BF16", "F16", "F32"]  # the best first


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_own_folder(folder: str, model: str) -> bool:
    """Whether a repository made this folder for the parts of one quantization."""
    return bool(_quantization(folder)) and _stem(folder) in ("", _stem(model))


def parts_of(name: str) -> list[str]:
    """All the files of a split model, given any one of them."""
    if (part := _PART.search(name)) is None:
        return [name]
    count = max(1, int(part[2]))
    return [_PART.sub(f"-{number:05}-of-{part[2]}", name) for number in range(1, count + 1)]


def choose_model(names: Collection[str], wanted: str | None, place: str) -> str:
    """`wanted` is a quantization, such as Q4_K_M, or the name of a file."""
    models = _models_in(names)
    if not models:
        raise CheckpointError(f"{place} holds no GGUF model")
    found = models
    if wanted is not None:
        asked = wanted.upper()
        tests = (
            lambda name: f"/{name}".upper().endswith(f"/{asked}"),
            lambda name: _quantization(name) == asked,
            lambda name: _quantization(name) == f"UD-{asked}",
        )
        found = next(filter(None, (list(filter(test, models)) for test in tests)), [])
    if len(found) == 1:
        return found[0]
    listed = found or models
    labels = list(map(_quantization, listed))
    pairs = zip(labels, listed, strict=True)
    choices = (own if own and labels.count(own) == 1 else name for own, name in pairs)
    fault = "holds several GGUF models" if found else f"has no {wanted}"
    raise CheckpointError(
        f"{place} {fault}. Choose one as {place}:NAME, where NAME is one of {', '.join(choices)}"
    )


def towers_for(names: Collection[str], model: str) -> list[str]:
    """The mmproj files that may be the model's, the best first. A folder may hold others' too."""
    towers = [one for one in sorted(names) if is_gguf_name(one) and "mmproj" in one.lower()]
    folders = PurePosixPath(model).parents
    paths = map(PurePosixPath, towers)
    towers = [str(one) for one in paths if one.parent in folders and not one.name.startswith("._")]
    own, is_alone = _stem(model), len(set(map(_stem, _models_in(names)))) <= 1
    named = [one for one in towers if _stem(one) == own]
    unnamed = [one for one in towers if is_alone or _stem(one) in ("", "model")]

    def rank(name: str) -> int:
        return [*_TOWER_TYPES, _quantization(name)].index(_quantization(name))

    return sorted(named or unnamed, key=rank)


def _models_in(names: Collection[str]) -> list[str]:
    return sorted({parts_of(one)[0] for one in names if _is_model(PurePosixPath(one).name)})


def _is_model(name: str) -> bool:
    """A model's name may say that an importance matrix was used, but then has a quantization."""
    is_imatrix = _IMATRIX.search(name) or ("imatrix" in name.lower() and not _quantization(name))
    return is_gguf_name(name) and not is_imatrix and not _NO_MODEL.search(name)


def _quantization(name: str) -> str:
    found = _QUANTIZATION.findall(_PART.sub("", name))
    return str(found[-1]).upper() if found else ""


def _stem(name: str) -> str:
    """What a file's name says of the model, without its quantization."""
    plain = _QUANTIZATION.sub("", _PART.sub("", PurePosixPath(name).name).lower())
    return re.sub(r"mmproj|(-split)?\.gguf$|[\W_]", "", plain)
