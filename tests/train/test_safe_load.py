"""The restricted reader gives `torch.load`'s tensors, runs none of a file's code, and bounds its sizes."""

import pickle
import pickletools
import sys
import zipfile
from argparse import Namespace
from collections import OrderedDict, defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from cgan_base.errors import InputError
from cgan_train.storage.safe_load import read_tensor_file, read_tensors

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


@pytest.fixture(autouse=True)
def use_temp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_checkpoint(content, is_zip=True, protocol=2):
    torch.save(content, "w.pt", _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol)
    return Path("w.pt")


def write_archive(pickle_bytes, storage=b""):
    with zipfile.ZipFile("w.pt", "w") as archive:
        archive.writestr("w/data.pkl", pickle_bytes)
        archive.writestr("w/data/0", storage)
    return Path("w.pt")


def read_pickle_bytes(content):
    with zipfile.ZipFile(save_checkpoint(content)) as archive:
        return pickletools.optimize(archive.read("w/data.pkl"))


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_and_plain_data_round_trip(is_zip, protocol):
    matrix, annotated = torch.randn(4, 6), torch.ones(2)
    annotated.note = "an attribute"
    dtypes = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8, torch.uint8, torch.bool
    tensors = {
        "views": [matrix, matrix.T, matrix[1:, ::2], matrix[2, 3], matrix[0].expand(3, 6), torch.empty(0, 3)],
        "dtypes": [(3 * matrix.abs()).to(dtype) for dtype in dtypes],
        "others": [nn.Parameter(matrix), annotated, *([matrix.abs().to(torch.uint16)] if is_zip else [])],
        "state": nn.BatchNorm2d(3).state_dict(),
    }
    plain = {"text": "猫", 3: (None, True, -(2**70), 0.25, [(), (1,), (1, 2)])}
    actual_tensors, actual_plain = read_tensors(save_checkpoint([tensors, plain], is_zip, protocol))
    torch.testing.assert_close(actual_tensors, tensors, rtol=0, atol=0)
    assert actual_plain == plain


def test_python_2_state_dict_from_a_gpu_is_read():
    """Python 2 wrote byte strings, and passed an OrderedDict's items to its constructor."""
    storage = b"(U\x07storagectorch\nFloatStorage\nU\x0277U\x06cuda:0K\x02NtQ"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\x00K\x02\x85K\x01\x85tR"
    state = b"\x80\x02ccollections\nOrderedDict\n]](U\x04bias" + tensor + b"ea\x85R."
    header = b"".join(pickle.dumps(value, 2) for value in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    data = np.array(2, "<i8").tobytes() + np.array([1.5, -2], "<f4").tobytes()
    Path("w.pt").write_bytes(header + state + pickle.dumps(["77"], 2) + data)
    torch.testing.assert_close(read_tensors(Path("w.pt")), {"bias": torch.tensor([1.5, -2])})


@both_formats
@pytest.mark.parametrize("protocol", [2, 5])
def test_other_objects_are_skipped_and_the_tensors_beside_them_are_read(is_zip, protocol):
    weights = OrderedDict(bias=torch.randn(3))
    content = {
        "args": Namespace(lr=np.float64(1e-3), root=Path("data")),
        "extras": [np.float32(9.5), np.arange(4), {1, 2}, frozenset("a"), nn.ReLU(), torch.float16, {(1, 2): 3}],
        "networks": defaultdict(list, G=weights),
    }
    result = read_tensor_file(save_checkpoint(content, is_zip, protocol))
    torch.testing.assert_close(result.content["networks"]["G"], weights)
    assert {"argparse.Namespace", "torch.nn.modules.activation.ReLU"} <= set(result.skipped_types)
    with pytest.raises(InputError, match=r"more than tensors and plain data \(argparse.Namespace"):
        read_tensors(Path("w.pt"))


MARKER_MODULE = """
from pathlib import Path

Path("imported").touch()

def create_marker(*_):
    Path("called").touch()

class Restored:
    def __init__(self):
        self.value = 1

    __setstate__ = create_marker

class Reduced:
    def __reduce__(self):
        return create_marker, ()
"""


@both_formats
def test_no_module_is_imported_and_no_function_is_called(is_zip, tmp_path, monkeypatch):
    Path("marker_module.py").write_text(MARKER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    module = __import__("marker_module")
    path = save_checkpoint({"a": module.Reduced(), "b": module.Restored(), "bias": torch.ones(2)}, is_zip)
    del sys.modules["marker_module"]
    Path("imported").unlink()

    assert read_tensor_file(path).content["bias"].tolist() == [1, 1]
    assert not Path("imported").exists() and not Path("called").exists() and "marker_module" not in sys.modules
    # The control: an ordinary unpickler does run this file's code.
    torch.load(path, weights_only=False)
    del sys.modules["marker_module"]
    assert Path("imported").exists() and Path("called").exists()


@pytest.mark.parametrize(
    "call",
    [
        b"(Vcalled\nios\nmkdir\n",
        b"(cos\nmkdir\nVcalled\no",
        b"Vos\nVmkdir\n\x93Vcalled\n\x85R",
        b"ctorch._tensor\n_rebuild_from_type_v2\n(cos\nmkdir\nNVcalled\n\x85NtR",
    ],
    ids=["INST", "OBJ", "STACK_GLOBAL", "argument of an allowed function"],
)
def test_no_other_form_of_call_is_executed(call):
    assert len(read_tensor_file(write_archive(b"\x80\x04" + call + b".")).skipped_types) == 1
    assert not Path("called").exists()


def test_sizes_are_bounded(monkeypatch):
    cyclic, shared = [], [0] * 100
    cyclic.append(cyclic)
    for _ in range(5):
        shared = [shared] * 100
    monkeypatch.setattr("cgan_train.storage.safe_load.MAX_OPCODE_COUNT", 2000)
    monkeypatch.setattr("cgan_train.storage.restricted_pickle.MAX_OPCODE_COUNT", 2000)
    monkeypatch.setattr("cgan_train.storage.safe_load.MAX_PICKLE_BYTES", 20_000)
    monkeypatch.setattr("cgan_train.storage.safe_load.MAX_FILE_BYTES", 50_000)
    for content, message in [
        (cyclic, "cyclic"),
        (shared, "more than 2,000 values"),
        ([None] * 2001, "more than 2,000 opcodes"),
        ("x" * 20_000, "pickle has more than 20,000 bytes"),
        (torch.zeros(20_000), "it has more than 50,000 bytes"),
        (torch.zeros(1).expand(10**6, 10**6), "tensors need more than"),
    ]:
        for is_zip in (True, False):
            with pytest.raises(InputError, match=f"too large to read: .*{message}"):
                read_tensor_file(save_checkpoint(content, is_zip))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"K\x05t", b"\x8a\x06\x00\x00\x00\x00\x00\x01t", "tensors need more than"),
        (b"K\x05t", b"K\x06t", "truncated"),
        (b"K\x05\x85", b"K\x06\x85", "out of bounds"),
    ],
)
def test_declared_sizes_must_match_the_data(old, new, message):
    pickle_bytes = read_pickle_bytes(torch.zeros(5))
    assert read_tensors(write_archive(pickle_bytes, bytes(20))).tolist() == [0] * 5
    with pytest.raises(InputError, match=message):
        read_tensors(write_archive(pickle_bytes.replace(old, new), bytes(20)))


def test_flipped_bit_in_a_tensor_fails_the_checksum():
    path = save_checkpoint(torch.full((8,), 65, dtype=torch.uint8))
    path.write_bytes(path.read_bytes().replace(b"A" * 8, b"A" * 7 + b"@"))
    with pytest.raises(InputError, match=r"corrupt.*wrong checksum"):
        read_tensors(path)


@given(st.booleans(), st.data())
@settings(max_examples=200)
def test_corrupt_file_raises_only_input_error(is_zip, data):
    path = save_checkpoint({"state": nn.Linear(2, 2).state_dict(), "args": Namespace(lr=0.1)}, is_zip)
    content = bytearray(path.read_bytes())
    index = data.draw(st.integers(0, len(content) - 1))
    path.write_bytes(content[:index])
    with pytest.raises(InputError, match="corrupt or is not a checkpoint"):
        read_tensor_file(path)
    content[index] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    with suppress(InputError):
        read_tensor_file(path)
