"""The command-line setup that the benchmark scripts share."""

import argparse
import logging
import sys
import warnings
from pathlib import Path

CGAN_EXECUTABLE = Path(sys.executable).with_name("cgan")


def make_parser(description):
    """Return a parser whose --help keeps the line breaks of `description`."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def silence_warnings():
    """Keep the warnings of the exporters and compilers out of the printed tables."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
