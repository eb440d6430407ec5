// Choose Run > Run to open histozoo's dialog. It trains a model on the classified annotations of all images in the
// project. Do not use "Run for project".

import qupath.lib.scripting.QP

def window = new HistozooWindow('histozoo: train a model')
def project = QP.getProject()
if (project == null) {
    window.showMessages(['Open a project first.'], true)
    return
}

def form = window.showTrainingForm()
if (form)
    new HistozooSession(window, project, { println it }).processProject([action: 'train'] + form)
