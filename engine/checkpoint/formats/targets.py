"""Which of a checkpoint's schemes is meant for a module."""

import re

from engine.checkpoint.spec import Quantization, Scheme


def scheme_for(module: str, quantization: Quantization) -> Scheme | None:
    """As in compressed-tensors, a name wins over a regular expression, that over a class, and a later group over an
    earlier one with the same target."""
    schemes = {target: scheme for scheme in quantization.schemes for target in scheme.targets}
    names = _spellings(module)
    if named := [target for target in schemes if _matches(target, names)]:
        return schemes[min(named, key=lambda target: (target.startswith("re:"), target))]
    return schemes.get(_class(module))


def is_ignored(module: str, quantization: Quantization) -> bool:
    names = (*_spellings(module), _class(module))
    return any(_matches(target, names) for target in quantization.ignore)


def _spellings(module: str) -> tuple[str, ...]:
    """Beside a vision tower, the text model's modules have one of two longer names."""
    module = module.removesuffix(".weight")
    return module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)


def _matches(target: str, names: tuple[str, ...]) -> bool:
    if target.startswith("re:"):
        return any(re.match(target.removeprefix("re:"), name) for name in names)
    return target in names


def _class(module: str) -> str:
    return "Embedding" if "embed_tokens" in module else "Linear"
