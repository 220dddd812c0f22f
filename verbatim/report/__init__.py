"""The HTML report: what is read from a run's folder, and the page that shows it."""
