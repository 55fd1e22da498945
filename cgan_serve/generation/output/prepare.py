"""Scans the output, decides whether this run may write there, and starts or resumes the dataset."""

from dataclasses import dataclass, replace

from cgan_base.errors import InputError, format_list
from cgan_data.structure.file_tree import is_system_file
from cgan_serve.generation.manifest import MANIFEST_NAME, Manifest
from cgan_serve.generation.output.stores import Store
from cgan_serve.generation.output.transaction import STATE_FILE_PATTERN, OutputTransaction, get_state_file_name
from cgan_serve.generation.spec import GenerationSpec

_SETTING_BY_FIELD = {
    **dict.fromkeys(("model_sha256", "shape", "classes"), "model"),
    **dict.fromkeys(("parts", "test_parts"), "part size"),
    "real": "real images",
    "classifier_sha256": "classifier",
}


@dataclass(frozen=True)
class OutputState:
    complete_spec: GenerationSpec | None
    """From the manifest."""
    started_specs: list[GenerationSpec]
    """From the `plan` state files."""
    replaced_specs: list[GenerationSpec]
    """From the `old` state files."""
    entries: list[str]
    """The top-level names, without state files and operating system metadata files."""

    @property
    def specs(self) -> list[GenerationSpec]:
        return list(dict.fromkeys(filter(None, [self.complete_spec, *self.started_specs, *self.replaced_specs])))


def scan_output(store: Store) -> OutputState:
    """Read the entries, the state files and the manifest, in that order.

    A concurrent run writes its `plan` file before its data files and deletes it after it writes the manifest. In this
    order, the scan therefore finds the spec of every data file that it lists.
    """
    entries = [
        name
        for name in store.list_entries()
        if not (STATE_FILE_PATTERN.fullmatch(name) or is_system_file(name, hidden=False))
    ]
    specs_by_suffix: dict[str, list[GenerationSpec]] = {"plan": [], "old": []}
    for name in sorted(store.list_entries()):
        suffix = (match := STATE_FILE_PATTERN.fullmatch(name)) and match[1]
        if suffix in specs_by_suffix and (state_file := Manifest.parse(store.read(name), store.name)):
            specs_by_suffix[suffix].append(state_file.spec)
    manifest = Manifest.parse(store.read(MANIFEST_NAME), store.name)
    complete_spec = manifest.spec if manifest else None
    return OutputState(complete_spec, specs_by_suffix["plan"], specs_by_suffix["old"], sorted(entries))


def prepare_output(store: Store, spec: GenerationSpec, *, has_seed: bool, force: bool) -> OutputTransaction:
    """Start or resume the dataset of `spec`, or raise `InputError` and leave the store unmodified.

    Without `has_seed`, a stored spec that differs only in its seed takes the place of `spec`.
    """
    state = scan_output(store)
    if not has_seed:
        # With `force`, a complete dataset is replaced by one with a new seed.
        candidates = state.started_specs if force else state.specs
        spec = next((stored for stored in candidates if replace(spec, seed=stored.seed) == stored), spec)
    # An equal stored spec may have other directory names.
    spec = next((stored for stored in state.specs if stored == spec), spec)
    other_specs = tuple(stored for stored in state.specs if stored != spec)
    if other_specs and not force:
        raise InputError(
            f"{store.name} already exists and contains a dataset that differs in: "
            f"{_describe_differences(spec, other_specs[0], has_seed)}. "
            "Choose another output directory, or replace the dataset with --force."
        )
    # A replacement stays staged even if the old manifest has been deleted. Otherwise it would reuse the old files.
    is_staged = bool(other_specs) or store.exists(get_state_file_name(spec, "hidden"))
    output = OutputTransaction(store, spec, other_specs, is_staged)
    if spec == state.complete_spec:
        return output
    if spec not in state.started_specs:
        if state.entries and not force and spec not in state.specs:
            raise InputError(
                f"{store.name} already exists and contains {format_list(state.entries, 3)}, which cgan has no record "
                "of. Choose another output directory, or add the dataset to this one with --force."
            )
        if state.entries:
            _reject_name_conflicts(store, spec, state)
        _start_dataset(output)
    if not is_staged:
        output.make_directories()
    return output


def _describe_differences(spec: GenerationSpec, stored_spec: GenerationSpec, has_seed: bool) -> str:
    field_names = [name for name in spec.list_differences(stored_spec) if has_seed or name != "seed"]
    settings = list(dict.fromkeys(_SETTING_BY_FIELD.get(name, name) for name in field_names))
    if len(settings) > 1 and "part size" in settings:
        settings.remove("part size")  # The part count is derived from the other settings.
    return format_list(settings or ["seed"]).replace("_", " ")


def _reject_name_conflicts(store: Store, spec: GenerationSpec, state: OutputState) -> None:
    """Raise if the dataset would overwrite a file that cgan did not write. `force` does not override this."""
    stored_specs = state.specs
    conflicts = (
        name
        for name in spec.iterate_files()
        if not any(stored.layout.contains_file(name) for stored in stored_specs) and store.exists(name)
    )
    name = MANIFEST_NAME if MANIFEST_NAME in state.entries and not state.complete_spec else next(conflicts, None)
    # Another shard of `spec` may have started since the scan, and written that file.
    if name and spec not in scan_output(store).specs:
        raise InputError(
            f"{store.name} contains {name}, which cgan has no record of and will not overwrite. Move that file."
        )


def _start_dataset(output: OutputTransaction) -> None:
    """Write the `plan` file and rescan, so that of two concurrent runs with different specs, one detects the other."""
    store, spec_name = output.store, get_state_file_name(output.spec, "plan")
    store.make_directory("")
    if output.is_staged:
        output.write_atomically(get_state_file_name(output.spec, "hidden"), b"")
    output.write_atomically(spec_name, Manifest(output.spec).to_json())
    if set(scan_output(store).specs) - {output.spec, *output.replaced_specs}:
        store.delete(spec_name)
        raise InputError(f"Another run with different settings or a different seed has just started in {store.name}.")
