"""The tab that samples counting frames, has them counted, and shows the corrected result."""

from functools import partial

import histozoo
from qtpy.QtWidgets import QPushButton

from napari_histozoo.jobs import PlainTextLabel
from napari_histozoo.study.figure_view import FigureView
from napari_histozoo.study.frame_counting import FrameCountingPanel
from napari_histozoo.study.tab import Tab, TabHost, open_in_default_application

ADDED_FRAME_COUNT = 20
INTRODUCTION = (
    "Count a random sample of frames yourself. That measures the bias of the automatic result in each group, and "
    "corrects it. Finish training first, because changed results need new frames."
)


class ValidationTab(Tab):
    title = "4 Validate"
    preferred_width_px = 520

    def __init__(self, panel: TabHost) -> None:
        super().__init__(panel, is_urgent=False)
        self.is_counting = False
        self.status = PlainTextLabel()
        self.counting = FrameCountingPanel(panel.viewer, self.job)
        self.figure = FigureView()
        self.result_text = PlainTextLabel()
        self.warning_text = PlainTextLabel()
        self.sample_button = self.create_button("", self._sample_frames)
        self.count_button = self.create_button("Count frames", self._start_counting)
        self.correct_button = self.create_button("Correct the results", self._correct_results)
        self.report_button = self.create_button("Open the report", self._open_report)
        self.warning_text.setStyleSheet("color: orange")
        self.add_row(self.status)
        self.add_row(self.sample_button, self.count_button)
        self.add_row(self.counting)
        self.add_row(self.correct_button, self.report_button)
        self.add_row(self.figure, stretch=1000)
        self.add_row(self.result_text)
        self.add_row(self.warning_text)
        self.body_layout.addStretch(1)
        self.counting.frame_saved.connect(self._on_frame_saved)
        self.job.busy_changed.connect(panel.schedule_refresh)

    def stop_jobs(self) -> None:
        super().stop_jobs()
        self.stop_counting()

    def refresh(self) -> None:
        study = self.study
        is_run = not study.is_run_behind
        directory = study.frames_directory
        has_frames = is_run and histozoo.FrameCounter.has_frames(directory)
        if not has_frames:
            self.stop_counting()
        statuses = histozoo.FrameCounter(directory).list_statuses() if has_frames else []
        counted_count = len(statuses) - statuses.count("open") - statuses.count("skipped")
        if has_frames:
            self.status.setText(f"Counted frames: {counted_count} of {len(statuses)}. Each is saved as you confirm it.")
        else:
            self.status.setText(INTRODUCTION if is_run else f"{INTRODUCTION} Run the study under Results first.")
        self.sample_button.setText(f"Add {ADDED_FRAME_COUNT} frames" if has_frames else "Sample frames")
        is_validated = has_frames and study.validation_directory.is_dir()
        states: dict[QPushButton, object] = {
            self.sample_button: is_run,
            self.count_button: has_frames and not self.is_counting,
            self.correct_button: counted_count,
            self.report_button: is_validated,
        }
        for button, is_enabled in states.items():
            button.setEnabled(bool(is_enabled) and not self.job.is_busy)
        self._show_result(is_validated and not (self.is_counting or self.job.is_busy))

    def stop_counting(self) -> None:
        """Show the study's image again."""
        if self.is_counting:
            self.is_counting = False
            self.counting.hide_frames()
            self.panel.canvas.hide_other_layers()
            if self.panel.image:
                self.panel.canvas.fit_view()
            self.panel.draw_overlay()

    def _show_result(self, is_visible: bool) -> None:
        study = self.study
        run_record = study.made("run")
        record = study.made("validation")
        is_visible = is_visible and record.get("stamp") == run_record.get("stamp")
        sentences = record["sentences"] if is_visible else {}
        measure = study.get_measure()
        name = next(
            (name for name in (measure and measure.name, *run_record.get("figures", ())) if name in sentences), ""
        )
        figure_path = run_record.get("figures", {}).get(name)
        lines = run_record["sentences"][name] if figure_path else sentences.get(name, [])
        if is_visible and not name:
            lines = ["The manual counts do not correct the chosen measure. The report has those that they do."]
        self.figure.setVisible(bool(figure_path))
        if figure_path:
            self.figure.show_figure(study.directory / figure_path, is_stale=False)
        self.result_text.setText("\n".join(lines))
        self.warning_text.setText("\n".join(record["cautions"] if is_visible else []))

    def _sample_frames(self) -> None:
        directory = self.study.frames_directory
        has_frames = histozoo.FrameCounter.has_frames(directory)
        count = len(histozoo.FrameCounter(directory).names) + ADDED_FRAME_COUNT if has_frames else None
        self.job.start(partial(self.study.sample_frames, count), self._on_frames_sampled, "Sampling frames")

    def _on_frames_sampled(self, _: None) -> None:
        self.job.show_message("")
        if self.isVisible():
            self.run_action(self._start_counting)

    def _start_counting(self) -> None:
        self.counting.open_frames(self.study.frames_directory)
        self.is_counting = True
        self.panel.refresh()

    def _on_frame_saved(self) -> None:
        if self.counting.is_finished:
            self._correct_results()
        self.panel.refresh()

    def _correct_results(self) -> None:
        self.stop_counting()
        self.job.start(self.study.validate, self._on_results_corrected, "Correcting")

    def _on_results_corrected(self, _: None) -> None:
        self.job.warnings = []  # they are shown below the figure, or under Results
        self.job.show_message("")

    def _open_report(self) -> None:
        open_in_default_application(self.study.validation_directory / "report.html")
