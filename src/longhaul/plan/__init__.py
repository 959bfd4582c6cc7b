"""Planning: from the config to tasks, their keys and their jobs. It never imports torch."""
