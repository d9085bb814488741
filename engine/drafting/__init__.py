"""Sources of drafts, and the controller that decides how much of them to take."""
