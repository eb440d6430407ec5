// Choose Run > Run to open histozoo's dialog. It runs a model, or the cell detector, on the selected annotations,
// the image or the project. Do not use "Run for project".

import qupath.lib.scripting.QP

def window = new HistozooWindow('histozoo: run a model')
def imageData = QP.getCurrentImageData(), project = QP.getProject()
def selectedIds = imageData ? QP.getSelectedObjects().findAll { it.isAnnotation() }.collect { it.getID().toString() } : []
def scopes = [selection: selectedIds, image: imageData != null, project: project != null].findAll { it.value }.keySet().toList()
if (!scopes) {
    window.showMessages(['Open an image or a project first.'], true)
    return
}

def session = new HistozooSession(window, project, { println it })
def modelChoices = session.listModels()
def form = modelChoices ? window.showRunForm(modelChoices, scopes) : null
if (!form)
    return
def request = [action: 'run', model: form.model, options: form.options]
if (form.scope == 'project')
    session.processProject(request)
else
    session.processImage(request, imageData, form.scope == 'selection' ? selectedIds : null)
