"""From data files to tasks and supervised examples."""
