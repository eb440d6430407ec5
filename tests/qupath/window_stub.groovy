/** Replaces the dialogs, which need JavaFX. It answers with the job's `form`, and appends what it shows to `windowLog`. */
class HistozooWindow {
    private Map job = qupath.lib.gui.QuPathGUI.instance.job
    private Closure onCancel

    HistozooWindow(String windowTitle) {}
    Map showRunForm(List<Map> modelChoices, List<String> scopes) { record([choices: modelChoices, scopes: scopes]); job.form }
    Map showTrainingForm() { job.form }
    void openProgress(Closure onCancel) { this.onCancel = onCancel }
    void closeProgress() {}
    void showMessages(List<String> messages, boolean isError) { record([messages: messages, isError: isError]) }

    void updateProgress(String text, double fraction) {
        record([progress: text, fraction: fraction])
        if (text == job.cancelAt)
            onCancel()
    }

    private void record(Map event) { new File(job.windowLog).append(groovy.json.JsonOutput.toJson(event) + '\n', 'UTF-8') }
}
