"""Graph rewrites, one per module.

A rewrite is a function `(editor) -> dict[str, int]`. It preserves the graph's output and leaves unmatched operators
unchanged. It returns a count for each description of a change, which `cgan export` prints.
"""
