"""Determines a dataset's structure. Every format reader uses these modules and makes no such decision itself.

1. `file_tree` lists the files once.
2. `splits` assigns a split to each path, using the names in `split_names`.
3. `class_layout` tells wrapper directories from classes, and `file_index` resolves the files that tables name.
4. `inventory` records the files and rows that are neither training images nor held-out images.
"""
