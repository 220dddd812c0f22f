"""The machinery under the scripts. It is handed what it needs, and never imports a script."""
