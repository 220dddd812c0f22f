"""What the commands in scripts/ import or start. Nothing here is typed."""
