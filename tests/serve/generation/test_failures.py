"""Killed runs, full disks, non-empty output directories and concurrent runs."""

import errno
import importlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from cgan_base import sync
from cgan_data.images import transforms
from cgan_data.images.encoding import encode_png
from cgan_serve import InputError, Manifest, Sampler, generate
from cgan_serve.generation import chunks
from cgan_serve.generation.output.stores import LocalStore
from cgan_serve.generation.output.transaction import OutputTransaction
from cgan_serve.generation.output.writers import DirectoryWriter
from tests.support.networks import read_directory_files
from tests.support.serving import wait_until

CGAN = Path(sys.executable).with_name("cgan")
SMALL_OPTIONS = {"n": 6, "part_size": 3, "threads": 1}


class SimulatedKill(BaseException):
    pass


def run_with_kill(step, monkeypatch, run):
    """Make the store's write operations raise from number `step` on, cleanup included. Return whether `run` raised."""
    step_counter = count()

    def wrap_method(method):
        def wrapper(*arguments, **options):
            if next(step_counter) >= step:
                raise SimulatedKill
            return method(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("create", "write_if_absent", "move", "delete", "make_directory", "delete_directory"):
            patch.setattr(LocalStore, name, wrap_method(getattr(LocalStore, name)))
        try:
            run()
        except SimulatedKill:
            return True
    return False


@pytest.fixture
def fast_runs(model, monkeypatch):
    """Share one sampler and skip fsync, for tests that simulate kills in hundreds of runs."""
    sampler = Sampler(model, threads=1)
    monkeypatch.setattr(importlib.import_module(generate.__module__), "Sampler", lambda *_: sampler)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def read_visible_files(directory):
    return {name: content for name, content in read_directory_files(directory).items() if not name.startswith(".")}


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    ("old_format", "new_format"),
    [(None, "folder"), (None, "parquet"), ("folder", "folder"), ("npz", "npz"), ("folder", "webdataset")],
)
@pytest.mark.usefixtures("fast_runs")
def test_resume_after_kill_at_each_step_matches_uninterrupted_run(
    model, tmp_path, monkeypatch, old_format, new_format, seed
):
    out, uninterrupted = tmp_path / "out", tmp_path / "uninterrupted"
    (tmp_path / "old").mkdir()
    if old_format:
        generate(model, tmp_path / "old", format=old_format, seed=2, **SMALL_OPTIONS)
    previous_files = read_directory_files(tmp_path / "old")

    def run():
        return generate(model, out, format=new_format, seed=seed, force=bool(old_format), **SMALL_OPTIONS)

    for step in count():
        shutil.copytree(tmp_path / "old", out)
        if not run_with_kill(step, monkeypatch, run):
            break
        remaining_files, finished_part_count = read_visible_files(out), len(list(out.glob(".cgan-*.done-*")))
        result = run()
        generate(model, uninterrupted, format=new_format, seed=result.seed, **SMALL_OPTIONS)
        expected = read_directory_files(uninterrupted)
        assert (
            read_directory_files(out) == expected
            and result.seed != 2
            and result.generated_count <= 6 - 3 * finished_part_count
        )
        assert {path.name for path in out.iterdir()} == {path.name for path in uninterrupted.iterdir()}
        if "manifest.json" in remaining_files:
            assert remaining_files in (previous_files, expected)
        elif old_format:
            assert finished_part_count == 2
        assert all(
            content in (previous_files.get(name), expected.get(name)) for name, content in remaining_files.items()
        )
        shutil.rmtree(out)
        shutil.rmtree(uninterrupted)
    assert step > 10


@pytest.mark.parametrize("data_format", ["folder", "parquet"])
def test_resume_after_signals_and_write_error_matches_uninterrupted_run(cgan, tmp_path, data_format):
    arguments = ["generate", "demo", "-n", "4000", "--part-size", "250", "--format", data_format, "-o"]
    out = tmp_path / "out"
    for part_count, stop_signal in ((1, signal.SIGKILL), (3, signal.SIGTERM), (5, signal.SIGKILL)):
        with subprocess.Popen([CGAN, *arguments, out]) as process:
            wait_until(lambda minimum=part_count: len(list(out.glob(".cgan-*.done-*"))) >= minimum)
            process.send_signal(stop_signal)
        assert process.returncode and not (out / "manifest.json").exists()
    result = subprocess.run(
        [CGAN, *arguments, out],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "too large" in result.stderr and result.stderr.count("\n") == 1
    assert "generated by this run" in cgan(*arguments, out).stdout
    seed = Manifest.read(out).spec.seed
    generate("demo", tmp_path / "uninterrupted", n=4000, part_size=250, format=data_format, seed=seed)
    assert read_directory_files(out) == read_directory_files(tmp_path / "uninterrupted")
    assert "Nothing left" in cgan(*arguments, out).stdout


def generate_until_disk_full(monkeypatch, *arguments, **options):
    """Call `generate`, and fail with ENOSPC after the first part."""
    process_chunk = DirectoryWriter.process_chunk

    def fail_after_first_chunk(writer, chunk):
        if chunk.start:
            raise OSError(errno.ENOSPC, "No space remaining_files on device")
        return process_chunk(writer, chunk)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(DirectoryWriter, "process_chunk", fail_after_first_chunk)
        generate(*arguments, **SMALL_OPTIONS | options)


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize(
    ("change", "name"), [({"seed": 2}, "seed"), ({"n": 9}, "counts"), ({"image_format": "webp"}, "image format")]
)
def test_changed_setting_is_named_in_error_and_force_replaces_dataset(
    model, tmp_path, monkeypatch, is_complete, change, name
):
    out, options = tmp_path / "out", SMALL_OPTIONS | {"seed": 1}
    if is_complete:
        generate(model, out, **options)
    else:
        generate_until_disk_full(monkeypatch, model, out, **options)
    previous_files = read_directory_files(out)
    with pytest.raises(InputError, match=f"differs in: {name}\\."):
        generate(model, out, **options | change)
    assert read_directory_files(out) == previous_files
    generate(model, out, **options | change, force=True)
    generate(model, tmp_path / "expected", **options | change)
    assert read_directory_files(out) == read_directory_files(tmp_path / "expected")


def test_force_preserves_user_files(model, tmp_path):
    out = tmp_path / "out"
    generate(model, out, n=6)
    # The last two resemble generated files: one index is out of range, and one belongs to another class.
    names = ["notes.txt", ".env", "0_cat/real.png", "0_cat/000000006.png", "0_cat/000000001.png"]
    user_files = dict.fromkeys(names, b"user data")
    for name, content in (user_files | {"1_dog/.DS_Store": b""}).items():
        (out / name).write_bytes(content)
    previous_files = read_directory_files(out)
    with pytest.raises(InputError, match=r"0_cat/000000006\.png.*will not overwrite"):
        generate(model, out, n=9, force=True)
    assert read_directory_files(out) == previous_files
    generate(model, out, n=9, format="npz", force=True)
    assert read_directory_files(out).items() >= user_files.items()
    assert read_directory_files(out).keys() - user_files.keys() == {"manifest.json", "train-00000.npz"}
    assert not (out / "1_dog").exists()


@pytest.mark.parametrize("seed", [1, 2], ids=["repair", "replace"])
@pytest.mark.parametrize("data_format", ["folder", "npz"])
@pytest.mark.usefixtures("fast_runs")
def test_force_backs_up_exactly_the_modified_files_despite_a_kill(model, tmp_path, monkeypatch, data_format, seed):
    options, out = SMALL_OPTIONS | {"format": data_format, "force": True}, tmp_path / "out"
    generate(model, tmp_path / "expected", seed=seed, **options)
    generate(model, tmp_path / "old", seed=1, **options)
    *_, deleted, modified = sorted((tmp_path / "old").rglob("*.[pn][np][gz]"), key=lambda path: path.name)
    deleted.unlink()
    modified.write_bytes(user_content := modified.read_bytes()[::-1])

    def run():
        return generate(model, out, seed=seed, **options)

    for step in count(0, 2):
        shutil.copytree(tmp_path / "old", out)
        was_killed = run_with_kill(step, monkeypatch, run)
        (backup,) = run().backups
        assert read_directory_files(out) == read_directory_files(tmp_path / "expected") | {backup: user_content}
        shutil.rmtree(out)
        if not was_killed:
            break


@pytest.mark.parametrize("is_recorded", [False, True])
def test_resume_regenerates_truncated_and_replaced_images(model, tmp_path, monkeypatch, is_recorded):
    generate(model, tmp_path / "expected", seed=1, **SMALL_OPTIONS)
    generate_until_disk_full(monkeypatch, model, out := tmp_path / "out", seed=1)
    if not is_recorded:
        next(out.glob(".cgan-*.done-0")).unlink()
    zeroed, truncated, replaced = sorted(out.glob("*/*.png"))
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    truncated.write_bytes(truncated.read_bytes()[:200])
    replaced.write_bytes(encode_png(np.zeros((16, 16, 3), np.uint8)))
    expected_backups = {truncated.read_bytes(), replaced.read_bytes()}
    backups = generate(model, out, seed=1, **SMALL_OPTIONS).backups
    assert read_visible_files(out) == read_directory_files(tmp_path / "expected")
    assert {(out / name).read_bytes() for name in backups} == expected_backups


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(("data_format", "image_count"), [("folder", 6), ("folder", 300), ("parquet", 6)])
def test_all_output_is_flushed_before_the_manifest(model, tmp_path, monkeypatch, data_format, image_count, force):
    """Each rename makes its file and its directory dirty, unless the file has been flushed under its old name."""
    options = {"n": image_count, "format": data_format, "force": force}
    if force:
        generate(model, tmp_path, **options)
    fsync, syncfs, replace = os.fsync, sync._call_syncfs, os.replace
    flushed_inodes, dirty_directories, checked_paths = set(), set(), []

    def record_fsync(descriptor):
        fsync(descriptor)
        flushed_inodes.add(inode := os.fstat(descriptor).st_ino)
        dirty_directories.discard(inode)

    def record_syncfs(descriptor):
        syncfs(descriptor)
        flushed_inodes.update(path.stat().st_ino for path in tmp_path.rglob("*"))
        dirty_directories.clear()

    def record_replace(source, target):
        if Path(target).name == "manifest.json":
            checked_paths.extend(tmp_path.glob("*/*"))
            assert not dirty_directories and {path.stat().st_ino for path in checked_paths} <= flushed_inodes
        replace(source, target)
        dirty_directories.add(Path(target).parent.stat().st_ino)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "replace", record_replace)
    monkeypatch.setattr(sync, "_call_syncfs", record_syncfs)
    generate(model, tmp_path, **options)
    assert len(checked_paths) == (image_count if data_format == "folder" else 1) and not dirty_directories


def test_a_failing_writer_thread_stops_the_others_and_leaves_no_temporary_file(model, tmp_path, monkeypatch):
    generate_until_disk_full(monkeypatch, model, tmp_path / "out", seed=1, n=600, threads=2)
    assert not list(tmp_path.glob("out/*temp_name*"))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("cgan-writer")]


@pytest.mark.parametrize("name", ["notes.txt", ".git", "manifest.json"])
def test_output_with_unknown_files_is_rejected_and_unmodified(model, tmp_path, name):
    (tmp_path / name).write_text("user data")
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match="already exists"):
            generate(model, out, n=3)
    if name == "manifest.json":
        with pytest.raises(InputError, match="will not overwrite"):
            generate(model, tmp_path, n=3, force=True)
    assert read_directory_files(tmp_path) == {name: b"user data"}


def test_replacement_does_not_reuse_old_files_after_manifest_is_deleted(model, tmp_path, monkeypatch):
    generate(model, out := tmp_path / "out", seed=1, **SMALL_OPTIONS)
    generate_until_disk_full(monkeypatch, model, out, seed=2, force=True)
    (out / "manifest.json").unlink()
    for directory in (out, tmp_path / "expected"):
        generate(model, directory, seed=2, **SMALL_OPTIONS)
    assert read_directory_files(out) == read_directory_files(tmp_path / "expected")


def test_corrupt_part_is_repaired_on_resume_and_requires_force_if_complete(model, tmp_path, monkeypatch):
    generate(model, tmp_path / "expected", seed=1, **SMALL_OPTIONS)
    generate_until_disk_full(monkeypatch, model, out := tmp_path / "out", seed=1)
    (out / "0_cat/000000000.png").write_bytes(b"\0")
    assert generate(model, out, seed=1, **SMALL_OPTIONS).generated_count == 6
    assert read_directory_files(out) == read_directory_files(tmp_path / "expected")
    (out / "1_dog/000000004.png").unlink()
    with pytest.raises(InputError, match="no longer matches"):
        generate(model, out, seed=1, **SMALL_OPTIONS)
    assert generate(model, out, seed=1, force=True, **SMALL_OPTIONS).generated_count == 3
    assert read_directory_files(out) == read_directory_files(tmp_path / "expected")


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("data_format", ["folder", "webdataset"])
def test_reordered_and_concurrent_duplicate_shards_write_same_dataset(model, tmp_path, data_format, force):
    options = {"n": 90, "part_size": 8, "format": data_format, "seed": 1, "threads": 1, "force": force}
    results = [generate(model, tmp_path / "serial", shard=(index, 3), **options) for index in (2, 0, 0, 1)]
    assert [(result.generated_count, result.complete) for result in results] == [
        (30, False),
        (30, False),
        (0, False),
        (30, True),
    ]
    for attempt in range(8):
        out = tmp_path / str(attempt)
        if force:
            generate(model, out, n=100, format=data_format, part_size=8)
        with ThreadPoolExecutor(6) as pool:
            futures = [pool.submit(generate, model, out, shard=(index % 3, 3), **options) for index in range(6)]
        assert any([future.result().complete for future in futures])  # noqa: C419  Raise any run's error.
        assert read_directory_files(out) == read_directory_files(tmp_path / "serial")


def inject_callback(monkeypatch, owner, name, callback, predicate=lambda *arguments: True):
    """Call `callback` once, before the first call that matches `predicate`. Return a list that records that call."""
    method, calls = getattr(owner, name), []

    def wrapper(*arguments):
        if not calls and predicate(*arguments):
            calls.append(name)
            callback()
        return method(*arguments)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


@pytest.mark.parametrize("event", ["write old spec", "rename manifest"])
def test_concurrent_runs_commit_same_replacement(model, tmp_path, monkeypatch, event):
    generate(model, tmp_path / "expected", seed=1, **SMALL_OPTIONS)
    generate(model, out := tmp_path / "out", seed=2, **SMALL_OPTIONS)

    def run():
        return generate(model, out, seed=1, force=True, **SMALL_OPTIONS)

    if event == "write old spec":
        calls = inject_callback(
            monkeypatch, OutputTransaction, "write_atomically", run, lambda _, name, *rest: name.endswith(".old")
        )
    else:
        calls = inject_callback(
            monkeypatch, LocalStore, "move", run, lambda _, temp_name, name: name == "manifest.json"
        )
    delete = LocalStore.delete

    def delete_unless_new_manifest(store, name):
        assert name != "manifest.json" or Manifest.read(out).spec.seed == 2
        delete(store, name)

    monkeypatch.setattr(LocalStore, "delete", delete_unless_new_manifest)
    assert run().complete and calls and read_directory_files(out) == read_directory_files(tmp_path / "expected")


@pytest.mark.parametrize("has_third_run", [False, True])
def test_run_completes_swap_of_killed_concurrent_run(model, tmp_path, monkeypatch, has_third_run):
    options = SMALL_OPTIONS | {"format": "npz", "force": True}
    generate(model, tmp_path / "expected", seed=1, **options)
    generate(model, out := tmp_path / "out", seed=2, **options)

    def run():
        return generate(model, out, seed=1, **options)

    def raise_kill():
        raise SimulatedKill

    def run_and_kill():
        with monkeypatch.context() as patch, pytest.raises(SimulatedKill):
            inject_callback(
                patch, OutputTransaction, "write_atomically", raise_kill, lambda _, name, *rest: name == "manifest.json"
            )
            run()
        if has_third_run:
            inject_callback(monkeypatch, LocalStore, "move", run, lambda _, temp_name, name: name == "manifest.json")
        raise FileNotFoundError  # The error that this run gets if it was reading one of the renamed files.

    calls = inject_callback(monkeypatch, OutputTransaction, "write_part_checksum", run_and_kill)
    assert run().complete and calls and read_directory_files(out) == read_directory_files(tmp_path / "expected")


@pytest.mark.parametrize("data_format", ["folder", "webdataset"])
def test_concurrent_run_on_other_hardware_keeps_checksums_valid(model, tmp_path, monkeypatch, data_format):
    options = SMALL_OPTIONS | {"seed": 1, "format": data_format, "shard": (0, 2)}
    generate(model, tmp_path, **options)
    original_files = read_visible_files(tmp_path)
    for path in tmp_path.glob(".cgan-*.done-*"):
        path.unlink()  # The state that a concurrent run read when it started.
    with monkeypatch.context() as patch:
        patch.setattr(chunks, "to_pixels", lambda images: transforms.to_pixels(images) ^ 1)
        assert generate(model, tmp_path, **options).generated_count == 3
    assert read_visible_files(tmp_path) == original_files and generate(model, tmp_path, **options).generated_count == 0
