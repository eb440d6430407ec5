"""What a study can compute. Each job defines its settings, its preview and the command that runs it."""
