"""The `cgan` command. Each subcommand parses its arguments, calls a library, and prints the result.

Subcommands import the libraries when they run, so that `cgan --help` and `cgan sample` start quickly.
"""
