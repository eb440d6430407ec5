import java.util.concurrent.Callable
import java.util.concurrent.FutureTask
import javafx.application.Platform
import javafx.beans.InvalidationListener
import javafx.scene.control.Alert
import javafx.scene.control.ButtonType
import javafx.scene.control.ComboBox
import javafx.scene.control.Dialog
import javafx.scene.control.Label
import javafx.scene.control.ProgressBar
import javafx.scene.control.TextArea
import javafx.scene.control.TextField
import javafx.scene.layout.GridPane
import javafx.scene.layout.VBox
import javafx.stage.FileChooser
import qupath.lib.gui.QuPathGUI

/** The dialogs. Their methods are called from the script's thread, and use only JavaFX and QuPath's main window. */
class HistozooWindow {
    private static final double FIELD_WIDTH = 480
    private static final Map<String, String> SCOPE_LABELS = [selection: 'Selected annotations', image: 'Current image', project: 'All images in the project']
    private static final Map<String, String> TASK_LABELS = [
        cell: 'Cells, from points or outlines', pixel: 'Pixels, from scribbles or regions', tile: 'Tiles, from large regions']
    private String windowTitle
    private Dialog progressDialog
    private Label progressLabel
    private ProgressBar progressBar

    HistozooWindow(String windowTitle) {
        this.windowTitle = windowTitle
    }

    /** Returns `model`, `scope` and `options`, or null if the user cancels. */
    Map showRunForm(List<Map> modelChoices, List<String> scopes) {
        callOnApplicationThread {
            def choices = modelChoices + [[label: 'Model file...', description: 'Choose an .onnx file after you click OK.']]
            def modelBox = createComboBox(choices.collect { it.label }), scopeBox = createComboBox(scopes.collect { SCOPE_LABELS[it] })
            def descriptionLabel = new Label(choices[0].description as String), optionField = createTextField('--mask none')
            descriptionLabel.setWrapText(true)
            descriptionLabel.setAlignment(javafx.geometry.Pos.TOP_LEFT)
            descriptionLabel.setPrefSize(FIELD_WIDTH, 72)
            def modelIndex = modelBox.getSelectionModel().selectedIndexProperty()
            modelIndex.addListener({ descriptionLabel.setText(choices[modelIndex.get()].description as String) } as InvalidationListener)
            if (!showForm(['Model': modelBox, '': descriptionLabel, 'Run on': scopeBox, 'Further options': optionField]))
                return null
            def model = choices[modelIndex.get()].model
            if (model == null) {
                def chooser = new FileChooser()
                chooser.getExtensionFilters().add(new FileChooser.ExtensionFilter('histozoo model', ['*.onnx']))
                model = chooser.showOpenDialog(QuPathGUI.getInstance().getStage())?.getAbsolutePath()
            }
            model == null ? null : [model: model, scope: scopes[scopeBox.getSelectionModel().getSelectedIndex()], options: optionField.getText()]
        }
    }

    /** Returns `task`, `model` and `options`, or null if the user cancels. */
    Map showTrainingForm() {
        callOnApplicationThread {
            def taskBox = createComboBox(TASK_LABELS.values()), nameField = createTextField('my-model'), optionField = createTextField('--method timm')
            if (!showForm(['Classify': taskBox, 'Model name': nameField, 'Further options': optionField]))
                return null
            [task: TASK_LABELS.keySet()[taskBox.getSelectionModel().getSelectedIndex()], model: nameField.getText(), options: optionField.getText()]
        }
    }

    /** Opens a modal dialog, so that the images cannot be edited while histozoo processes them. */
    void openProgress(Closure onCancel) {
        callOnApplicationThread {
            progressLabel = new Label('Starting histozoo')
            progressBar = new ProgressBar()
            progressBar.setPrefWidth(FIELD_WIDTH)
            progressDialog = configureDialog(new Dialog(), new VBox(8d, progressLabel, progressBar))
            progressDialog.getDialogPane().getButtonTypes().add(ButtonType.CANCEL)
            progressDialog.setOnHidden { onCancel() }
            progressDialog.show()
        }
    }

    void updateProgress(String text, double fraction) {
        Platform.runLater {
            progressLabel.setText(text)
            progressBar.setProgress(fraction ?: ProgressBar.INDETERMINATE_PROGRESS)
        }
    }

    void closeProgress() {
        def dialog = progressDialog
        Platform.runLater {
            dialog.setOnHidden(null)
            dialog.close()
        }
    }

    void showMessages(List<String> messages, boolean isError) {
        Platform.runLater {
            def textArea = new TextArea(messages.join('\n\n'))
            textArea.setEditable(false)
            textArea.setWrapText(true)
            configureDialog(new Alert(isError ? Alert.AlertType.ERROR : Alert.AlertType.INFORMATION), textArea).show()
        }
    }

    boolean showForm(Map fieldsByLabel) {
        def grid = new GridPane()
        grid.setHgap(8)
        grid.setVgap(8)
        fieldsByLabel.eachWithIndex { label, field, int row -> grid.addRow(row, new Label(label as String), field) }
        def dialog = configureDialog(new Dialog(), grid)
        dialog.getDialogPane().getButtonTypes().addAll([ButtonType.OK, ButtonType.CANCEL])
        return dialog.showAndWait().orElse(null) == ButtonType.OK
    }

    Dialog configureDialog(Dialog dialog, content) {
        dialog.initOwner(QuPathGUI.getInstance().getStage())
        dialog.setTitle(windowTitle)
        dialog.setHeaderText(null)
        dialog.setResizable(true)
        dialog.getDialogPane().setContent(content)
        return dialog
    }

    static ComboBox createComboBox(Collection labels) {
        def comboBox = new ComboBox()
        comboBox.getItems().addAll(labels)
        comboBox.getSelectionModel().selectFirst()
        comboBox.setPrefWidth(FIELD_WIDTH)
        return comboBox
    }

    static TextField createTextField(String example) {
        def textField = new TextField()
        textField.setPromptText('For example: ' + example)
        return textField
    }

    static def callOnApplicationThread(Closure action) {
        def task = new FutureTask(action as Callable)
        Platform.runLater(task)
        return task.get()
    }
}
