"""Downloading pretrained weights and models from Hugging Face."""

import re
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

from histozoo.utils.errors import DiskFullError, HistozooError, UsageError, report_full_disk
from histozoo.utils.files import get_cache_directory

HUB_MODEL_FILE_NAME = "model.onnx"
REPOSITORY_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
MAX_TIMEOUT_SECONDS = 86_400  # a timeout of years, set to mean "never", overflows the HTTP client's clock
LOGIN_ADVICE = "run `hf auth login`. HF_TOKEN overrides that login if it is set."


def fetch_weights(
    repository: str, *filenames: str, along_with: Sequence[str] = (), revision: str | None = None
) -> Path:
    """Return the local path of a Hugging Face file, and download the file if necessary.

    A copy that the user has put into histozoo's cache takes precedence over one in the Hugging Face cache.

    Parameters
    ----------
    repository : str
        A name of the form `owner/model`.
    *filenames : str
        Alternative file names. The first that exists in the repository is used.
    along_with : list of str
        Other required files, which the error message lists if the download fails.
    revision : str
        A commit, tag or branch. A tag or branch is looked up again on each call, unless the hub cannot be reached. By
        default a cached copy is used without a lookup, and otherwise the main branch.

    Returns
    -------
    path
        The path of the file on this machine.

    Examples
    --------
    >>> histozoo.fetch_weights("timm/resnet18.a1_in1k", "config.json").name
    'config.json'
    """
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    if not REPOSITORY_PATTERN.fullmatch(repository):
        raise UsageError(f"'{repository}' is neither an existing path nor a Hugging Face name of the form owner/model.")
    manual_directory = get_cache_directory("weights") / (
        f"{repository}@{quote(revision, safe='')}" if revision else repository
    )
    for filename in filenames:
        if (manual_directory / filename).is_file():
            return manual_directory / filename
        cached_path = None if revision else try_to_load_from_cache(repository, filename)
        if isinstance(cached_path, str):
            return Path(cached_path)
    remedy = ""
    for filename in filenames:
        try:
            with report_full_disk(constants.HF_HUB_CACHE):
                return Path(hf_hub_download(repository, filename, revision=revision))
        except DiskFullError:
            raise
        except errors.GatedRepoError:
            raise HistozooError(
                f"{repository} is a gated model, which its authors share on request. Ask for access at https://huggingface.co/"
                f"{repository}. Once it is granted, run `hf auth login` with that account, and try again."
            ) from None
        except errors.RevisionNotFoundError:
            raise HistozooError(
                f"{repository} has no revision '{revision}'. Give a commit, a tag or a branch of that repository."
            ) from None
        except errors.RemoteEntryNotFoundError:
            cause = "the model has no such file"
            continue
        except Exception as error:  # the HTTP client's own errors share no base class with the hub's
            cause, remedy = describe_hub_failure(error)
        break
    advice = f"{remedy} Or download" if remedy else "Download"
    required_files = " and ".join([filenames[0], *along_with])
    raise HistozooError(
        f"Cannot get {filenames[0]} of {repository} ({cause}). {advice} {required_files} "
        f"from https://huggingface.co/{repository}/tree/{revision or 'main'} into {manual_directory}"
    )


def describe_hub_failure(error: Exception) -> tuple[str, str]:
    """Return the cause of a failed download, and a remedy other than a manual download ("" if there is none)."""
    from huggingface_hub import errors

    # huggingface_hub raises this for every status that it does not handle, including 403, and chains the HTTP error.
    is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
    original_error = error.__cause__ if is_wrapped else error
    if not isinstance(original_error, errors.HfHubHTTPError):
        cause = "the hub cannot be reached" if is_wrapped else " ".join(str(error).split())
        return cause, ""
    status = original_error.response.status_code
    if status == HTTPStatus.NOT_FOUND or isinstance(original_error, errors.RepositoryNotFoundError):
        return "the hub has no such model, or it is private", f"Check the name. For a private model, {LOGIN_ADVICE}"
    if status == HTTPStatus.UNAUTHORIZED:
        return (
            "HTTP 401: the hub rejects the token, which is invalid or has expired",
            f"Create a token, and {LOGIN_ADVICE}",
        )
    if status == HTTPStatus.FORBIDDEN:
        return (
            "HTTP 403: the token lacks permission for this model, or a proxy blocks the request",
            f"Give a token read access to it at https://huggingface.co/settings/tokens, and {LOGIN_ADVICE}",
        )
    return f"the hub answers with HTTP {status}", "Try again later."


def fetch_hub_file(url: str) -> tuple[Path, str]:
    """Download `hf://owner/repository[@revision][/file]`. Return its local path, and its URL with the commit."""
    from huggingface_hub import parse_hf_uri

    uri = None
    with suppress(ValueError):
        uri = parse_hf_uri(url)
    if not uri or uri.type != "model" or {".", ".."} & set(re.split(r"[/\\]", f"{uri.revision}/{uri.path_in_repo}")):
        raise UsageError(
            f"Write {url} as hf://owner/repository/file.onnx, or hf://owner/repository@revision/file.onnx."
        )
    file_name = uri.path_in_repo or HUB_MODEL_FILE_NAME
    path = fetch_weights(uri.id, file_name, revision=uri.revision)
    # The hub's cache has a directory for each commit. The commit of a manually downloaded copy is unknown.
    root_directory = path.parents[file_name.count("/")]
    commit = f"@{root_directory.name}" if root_directory.parent.name == "snapshots" else ""
    return path, f"hf://{uri.id}{commit}/{file_name}"
