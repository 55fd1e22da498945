"""Downloads a model file from the Hugging Face Hub, through huggingface_hub and its cache."""

import re
from pathlib import Path

from cgan_base.dependencies import require_extra
from cgan_base.errors import CganError, InputError, get_first_line

_PREFIX = "hf://"
_URL_PATTERN = re.compile(r"hf://(?P<repo_id>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<filename>.*[^/])")


def is_hub_url(model: object) -> bool:
    return isinstance(model, str) and model.startswith(_PREFIX)


def download_model(url: str) -> Path:
    """Return the path of the cached copy of `url`, which is hf://OWNER/REPO[@REVISION]/FILE."""
    if not (match := _URL_PATTERN.fullmatch(url)) or {"", ".", ".."} & set(match["filename"].split("/")):
        raise InputError(f"A model on the Hugging Face Hub is hf://OWNER/REPO[@REVISION]/FILE, not {url!r:.200}.")
    require_extra("hub", "huggingface_hub")
    from huggingface_hub import errors, hf_hub_download

    repo_id, revision, filename = match.group("repo_id", "revision", "filename")
    try:
        return Path(hf_hub_download(repo_id, filename, revision=revision, library_name="cgan"))
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"Cannot download {url}: the repository {repo_id} does not exist, or is private or gated. "
            "For access, set HF_TOKEN or run: hf auth login"
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"Cannot download {url}: {repo_id} has no revision {revision}.") from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"Cannot download {url}: {repo_id} has no file {filename}.") from None
    except errors.HFValidationError as error:
        raise InputError(f"Cannot download {url}: {get_first_line(error)}") from None
    except errors.LocalEntryNotFoundError as error:
        raise CganError(
            f"Cannot download {url}: the Hugging Face Hub is unavailable, and the file is not in the cache. "
            f"Cause: {get_first_line(error.__cause__ or error)}"
        ) from None
    except Exception as error:  # The errors of the HTTP client and of the storage backend share no other base class.
        raise CganError(f"Cannot download {url}: {get_first_line(error)}") from None
