"""Implements `--module FILE:CLASS`: builds the user's own generator and finds its weights in a checkpoint."""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

from torch import Tensor, nn

from cgan_base.errors import InputError, format_list, get_first_line, make_unknown_choice_error

_SPEC_PATTERN = re.compile(r"(.+?\.py):(\w+)(\(.*\))?", re.DOTALL | re.IGNORECASE)
_MAX_NESTING_DEPTH = 3


def build_module(spec: str) -> nn.Module:
    """Build the module that `spec`, which is FILE.py:NAME or FILE.py:NAME(ARGUMENTS), describes.

    NAME is a class, a factory function or a module instance. ARGUMENTS are Python literals.
    """
    if not (match := _SPEC_PATTERN.fullmatch(spec)):
        raise InputError(
            f"--module must be FILE.py:CLASS, such as model.py:Generator or 'model.py:G(100)', not {spec!r}."
        )
    path, name, argument_text = Path(match[1]), match[2], match[3] or "()"
    args, kwargs = _parse_literal_arguments(argument_text)
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    import_spec = importlib.util.spec_from_file_location("cgan_own_module", path)
    assert import_spec is not None and import_spec.loader is not None
    python_module = sys.modules[import_spec.name] = importlib.util.module_from_spec(import_spec)
    # Import the file as if from its own directory. Many such files parse their command line at import time.
    with (
        patch.multiple(sys, argv=[str(path)], path=[str(path.resolve().parent), *sys.path], dont_write_bytecode=True),
        redirect_stdout(sys.stderr),
    ):
        try:
            import_spec.loader.exec_module(python_module)
        except (Exception, SystemExit) as error:  # The user's code may raise anything.
            raise InputError(f"Importing {path} failed. {type(error).__name__}: {get_first_line(error)}") from error
        if not hasattr(python_module, name):
            class_names = (key for key, value in vars(python_module).items() if isinstance(value, type))
            raise make_unknown_choice_error("class", name, class_names)
        factory = getattr(python_module, name)
        try:
            generator = factory if isinstance(factory, nn.Module) else factory(*args, **kwargs)
        except Exception as error:
            raise InputError(
                f"{name}{argument_text} failed. {type(error).__name__}: {get_first_line(error)}. "
                f"Pass its arguments in parentheses, as in --module '{path}:{name}(100, classes=10)'."
            ) from error
    if not isinstance(generator, nn.Module):
        raise InputError(f"{name} in {path} returns {type(generator).__name__}, not a torch module.")
    return generator


def _parse_literal_arguments(argument_text: str) -> tuple[list[object], dict[str, object]]:
    try:
        call = ast.parse(f"_{argument_text}", mode="eval").body
        if isinstance(call, ast.Call):
            kwargs = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
            return list(map(ast.literal_eval, call.args)), kwargs
    except (SyntaxError, ValueError):
        pass
    raise InputError(
        f"The arguments {argument_text} of --module must be Python literals. "
        "For other values, name a function that builds the generator."
    )


def load_weights(module: nn.Module, path: Path, content: object, entry: str | None) -> str:
    """Load the one state dict in `content` whose keys match `module`, and return its name ("" for the top level)."""
    expected = module.state_dict()
    state_dicts = dict(_find_state_dicts(content, "", set(expected)))
    if entry is not None and entry not in state_dicts:
        if any(state_dicts):
            raise make_unknown_choice_error("entry", entry, filter(None, state_dicts))
        raise InputError(f"{path} has no entry {entry}.")
    mismatches = {
        name: _list_mismatches(expected, tensors) for name, tensors in state_dicts.items() if entry in (None, name)
    }
    if not mismatches:
        raise InputError(f"{path} contains no state dict. Save the generator's state_dict().")
    matching_names = [name for name in mismatches if not mismatches[name]]
    if len(matching_names) > 1:
        raise InputError(
            f"{path} contains several matching state dicts: {format_list(matching_names)}. Choose one with --entry."
        )
    if not matching_names:
        fewest_mismatches = min(mismatches.values(), key=len)
        raise InputError(f"{path} does not match the module: {format_list(fewest_mismatches, 4)}.")
    module.load_state_dict(state_dicts[matching_names[0]], strict=False)
    return matching_names[0]


def _find_state_dicts(
    content: object, key_path: str, expected_keys: set[str]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield (name, tensors) for each nested dict, and for each prefix that `expected_keys` have in it (`module.`)."""
    if not isinstance(content, Mapping) or key_path.count(".") > _MAX_NESTING_DEPTH:
        return
    if tensors := {str(key): value for key, value in content.items() if isinstance(value, Tensor)}:
        splits = ((key, dot.end()) for key in tensors for dot in re.finditer(r"\.", key))
        for prefix in ["", *sorted({key[:start] for key, start in splits if key[start:] in expected_keys})]:
            state_dict = {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}
            yield (key_path + prefix)[:-1], state_dict
    for key, value in content.items():
        yield from _find_state_dicts(value, f"{key_path}{key}.", expected_keys)


def _list_mismatches(expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> list[str]:
    missing = [f"{key} is missing" for key in expected if key not in actual and not key.endswith("num_batches_tracked")]
    unused = [f"{key} is unused" for key in actual if key not in expected]
    wrong_shapes = [
        f"{key} has the shape {list(actual[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in expected.items()
        if key in actual and not nn.parameter.is_lazy(tensor) and actual[key].shape != tensor.shape
    ]
    return missing + unused + wrong_shapes
