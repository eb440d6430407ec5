"""Uploading files to a Hugging Face repository."""

from collections.abc import Sequence
from pathlib import Path

from histozoo.utils.errors import HistozooError
from histozoo.zoo.weights import HUB_MODEL_FILE_NAME, LOGIN_ADVICE


def upload_files(files: Sequence[Path], repository: str, is_public: bool) -> str:
    """Commit `files` to `repository`, which is created if necessary. Return the model's URL at that commit."""
    from huggingface_hub import CommitOperationAdd, HfApi, errors

    api = HfApi()
    try:
        api.create_repo(repository, private=not is_public, exist_ok=True)
        operations = [CommitOperationAdd(file.name, file) for file in files]
        commit = api.create_commit(repository, operations, commit_message="Upload a histozoo model")
    except Exception as error:  # the HTTP client's own errors share no base class with the hub's
        cause = " ".join(str(error).split())[:300]
        remedy = "Check the connection, and run the command again."
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            cause = f"HTTP {error.response.status_code}: you are not logged in, or may not write to that repository"
            remedy = f"Check the owner's name, create a token with write access, and {LOGIN_ADVICE}"
        raise HistozooError(
            f"The files are in {files[0].parent}, but the upload to {repository} failed ({cause}). {remedy}"
        ) from None
    return f"hf://{repository}@{commit.oid}/{HUB_MODEL_FILE_NAME}"
