"""The jobs by name, in the order in which the panel lists them."""

from histozoo.studies.jobs.base import Job
from histozoo.studies.jobs.models import CellJob, PixelJob, TileJob
from histozoo.studies.jobs.thresholds import IhcJob, StainJob
from histozoo.utils.errors import UsageError

_JOB_LIST: list[Job] = [CellJob(), IhcJob(), StainJob(), PixelJob(), TileJob()]
JOBS: dict[str, Job] = {job.name: job for job in _JOB_LIST}


def get_job(name: str) -> Job:
    if name not in JOBS:
        raise UsageError(f"There is no job '{name}'. Choose one of: {', '.join(JOBS)}.")
    return JOBS[name]
