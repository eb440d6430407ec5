// Checks that this QuPath computes the same probabilities as histozoo.

import qupath.lib.scripting.ScriptAttributes

new Network(binding.variables[ScriptAttributes.FILE_PATH] as String).close()
println 'The self-test has passed.'
