"""Commits a dataset whose parts are all written. A resumed or concurrent run may repeat any step."""

from contextlib import suppress

from cgan_base.errors import CganError
from cgan_data.structure.file_tree import is_system_file
from cgan_serve.generation.manifest import MANIFEST_NAME, Manifest
from cgan_serve.generation.output.backups import back_up_file, find_modified_files
from cgan_serve.generation.output.prepare import scan_output
from cgan_serve.generation.output.transaction import STATE_FILE_PATTERN, OutputTransaction, get_state_file_name
from cgan_serve.generation.spec import GenerationSpec


def commit_dataset(output: OutputTransaction) -> bool:
    """If all parts are written, swap out the replaced datasets and write the manifest. Return whether it exists."""
    store, spec = output.store, output.spec
    if not output.read_manifest():
        entries = set(store.list_entries())
        is_written = all(get_state_file_name(spec, f"done-{part}") in entries for part in range(spec.parts))
        checksums = tuple(filter(None, map(output.read_part_checksum, range(spec.parts)))) if is_written else ()
        if len(checksums) == spec.parts:
            _publish_dataset(output, Manifest(spec, checksums))
        elif not output.read_manifest():
            return False
    else:
        for old_spec in output.replaced_specs:
            _delete_replaced_dataset(output, old_spec)
    _delete_state_files(output)
    return True


def _delete_state_files(output: OutputTransaction) -> None:
    """Delete all state files except those of a replacement that has started since this run did.

    The files that store a spec are deleted last, so that a killed run leaves no state file without its spec.
    """
    names = list(filter(STATE_FILE_PATTERN.fullmatch, output.store.list_entries()))
    spec_name = get_state_file_name(output.spec, "plan")
    known_names = {spec_name, *(get_state_file_name(spec, "plan") for spec in output.replaced_specs)}
    other_prefixes = tuple(name.removesuffix("plan") for name in set(names) - known_names if name.endswith(".plan"))
    for name in sorted(names, key=lambda name: (name == spec_name, name.endswith((".plan", ".old")))):
        if not name.startswith(other_prefixes):
            output.store.delete(name)


def _publish_dataset(output: OutputTransaction, manifest: Manifest) -> None:
    store, spec = output.store, output.spec
    state = scan_output(store)
    if set(state.specs) - {spec, *output.replaced_specs}:
        raise CganError(f"Another run has started to replace the dataset in {store.name}.")
    for old_spec in output.replaced_specs:
        _back_up_modified_files(output, old_spec)
    for old_spec in output.replaced_specs:
        output.write_atomically(get_state_file_name(old_spec, "old"), Manifest(old_spec).to_json())
        store.delete(get_state_file_name(old_spec, "plan"))
    # A concurrent run may have written the manifest of `spec` since the scan.
    if state.complete_spec and state.complete_spec != spec and not output.read_manifest():
        store.delete(MANIFEST_NAME)
        store.sync([""])
    for old_spec in output.replaced_specs:
        _delete_replaced_dataset(output, old_spec)
    if output.is_staged:
        output.make_directories()
        for part in range(spec.parts):
            for staged_name, final_name in output.list_name_pairs(part):
                with suppress(FileNotFoundError):
                    store.move(staged_name, final_name)
        store.sync(["", *spec.layout.directories])
    output.write_atomically(MANIFEST_NAME, manifest.to_json())


def _back_up_modified_files(output: OutputTransaction, old_spec: GenerationSpec) -> None:
    """Back up each file of `old_spec` that does not match its checksum, before the swap deletes or overwrites it."""
    store = output.store
    old_output = OutputTransaction(store, old_spec, (), store.exists(get_state_file_name(old_spec, "hidden")))
    old_manifest = old_output.read_manifest()
    if old_output.is_staged and not old_manifest:
        return
    for part in range(old_spec.parts):
        checksum = old_manifest.checksums[part] if old_manifest else old_output.read_part_checksum(part)
        if checksum and (names := find_modified_files(output, old_spec, part, checksum)):
            # A run that has started the swap has made the backups, and a mismatch is then a file of the new dataset.
            if store.exists(get_state_file_name(old_spec, "old")) or output.read_manifest():
                return
            for name in names:
                back_up_file(output, name)


def _delete_replaced_dataset(output: OutputTransaction, old_spec: GenerationSpec) -> None:
    """Skip the names that the new dataset also has, because a concurrent run may have overwritten those already."""
    store, spec = output.store, output.spec
    for name in old_spec.iterate_files():
        if not spec.layout.contains_file(name):
            store.delete(name)
    # A leftover empty class directory would shift the labels that readers assign to the other directories.
    for directory in sorted(set(old_spec.layout.directories) - set(spec.layout.directories), reverse=True):
        if all(is_system_file(name, hidden=False) for name in store.list_entries(directory)):
            for name in store.list_entries(directory):
                with suppress(OSError):
                    store.delete(f"{directory}/{name}")
            store.delete_directory(directory)
