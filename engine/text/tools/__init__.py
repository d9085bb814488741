"""Tool calls: the table of formats, and the grammar and the readers that follow from a row of it."""
