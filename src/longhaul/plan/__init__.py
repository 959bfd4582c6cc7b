"""From settings to tasks and their keys, and why a task will run. It imports no torch."""
