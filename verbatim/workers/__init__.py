"""Where the user's code runs, and what comes back from it. Nothing here imports torch."""
