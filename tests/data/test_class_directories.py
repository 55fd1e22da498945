"""Class names as directory names."""

import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from cgan_data.classes import make_directory_names

edge_case_names = st.sampled_from(
    ["a/b", "..", "=1+1", "Café", "Cafe\u0301", "a", "A", "CON", "x.", "é" * 300, "10", "2"]
)
split_like_names = st.lists(st.sampled_from(["train", "eval", "dev", "s", " ", "(", "7", "x" * 195]), min_size=1).map(
    "".join
)


@given(
    st.lists(edge_case_names | split_like_names | st.text(min_size=1), min_size=1, max_size=15, unique=True),
    st.booleans(),
)
def test_directory_names_are_valid_distinct_and_sorted_in_label_order(classes, is_sorted):
    names = make_directory_names(sorted(classes) if is_sorted else classes)
    assert names == sorted(names)
    assert len({unicodedata.normalize("NFC", name).casefold() for name in names}) == len(classes)
    for name in names:
        assert len(name.encode()) <= 255 and name.isprintable() and name.upper() != "CON"
        assert not set(name) & set('<>:"/\\|?*') and name[0] != "." and name[-1] not in ". "


def test_valid_sorted_names_are_unchanged():
    assert make_directory_names(["Café", "contest", "trains"]) == ["Café", "contest", "trains"]
    assert make_directory_names([str(number) for number in range(12)])[9:] == ["09_9", "10_10", "11_11"]


def test_split_keywords_and_reserved_names_are_escaped():
    assert make_directory_names(["ship", "test tube", "train"]) == ["0_ship", "1_tes%74 tube", "2_trai%6E"]
    assert make_directory_names(["manifest.json"]) == ["0_manifest%2Ejson"]
    assert make_directory_names(["x" * 194 + " trains"])[0].endswith(" trai%6E")
