"""The output protocol: writes a dataset so that a killed run resumes and concurrent runs cooperate, without locks.

A part is a range of consecutive rows, and the unit of resumption. All state is in hidden files at the root of
the output. None is a directory, because readers of class directories would take it for a class. Their names are
`.cgan-KEY.SUFFIX`, where KEY is `GenerationSpec.key`:

    plan         The spec. It is written before any data file and deleted last.
    hidden       Marks a staged dataset: one that started as a replacement for another.
    done-PART    The checksum of a finished part. It is written after the part's files are flushed to disk.
    new-NUMBER   A finished data file of a staged dataset, which the swap renames to its final name.
    old          The spec of a replaced dataset whose files are being deleted. KEY is that dataset's key.
    draft-RANDOM A temporary file. Every file is written under such a name and then renamed.

A dataset goes through these states:

    State      Recognized by                       Transition to the next state
    absent     no `plan` and no manifest           `prepare_output` writes `hidden` if staged, and then `plan`.
    writing    `plan`, and a part without `done-`  A writer stores a part's files, and `done-PART` follows.
    written    `plan` and every `done-PART`        `commit_dataset` starts the swap if the dataset is staged, and
                                                   otherwise writes the manifest.
    swapping   `old` of the replaced dataset       `commit_dataset` deletes the old manifest and the old data files,
                                                   renames each `new-NUMBER`, and writes the manifest.
    committed  the manifest and state files        `commit_dataset` deletes the state files.
    complete   the manifest alone                  With `force`, a corrupt part returns the dataset to `writing`.

Every transition is idempotent, so any run of the same spec can continue from any state. A manifest exists only while
all files that it describes exist. A replaced dataset stays readable until the swap. A file that does not match its
checksum is copied to `.cgan-backup-*` before it is deleted or overwritten.
"""
