"""Jobs that tests send to napari's worker process, which monkeypatching does not reach."""

import os
import time

from napari_histozoo.tasks import run_on_slide


def run_until_cancelled(*arguments):
    """Run `run_on_slide`, and block after the first chunk until the job is cancelled."""
    monitor = arguments[-1]
    send_predictions = monitor.on_findings

    def send_and_block(predictions):
        send_predictions(predictions)
        while True:
            monitor.check("waiting")
            time.sleep(0.02)

    monitor.on_findings = send_and_block
    return run_on_slide(*arguments)


def crash_worker(_):
    os._exit(9)
